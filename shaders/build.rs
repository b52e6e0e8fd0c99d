//! Compiles every variant of every shader, and writes the table that `src/lib.rs` includes.

use std::collections::{HashMap, HashSet};
use std::error::Error;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

use glslang::include::{IncludeHandler, IncludeResult, IncludeType};
use glslang::{Compiler, CompilerOptions, ShaderInput, ShaderSource, ShaderStage, SpirvVersion, Target, VulkanVersion};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The sources that are built once for each of some families, and what the modules' names start with. Matmuls are
/// also built for each format.
const FAMILIES: [(&str, &str, &[&str]); 9] = [
    ("matvec", "matvec", &["fp32", "int8"]),
    ("matvec.fragments", "matvec", &["fragments", "emulated"]),
    ("matmul", "matmul", &["fp32", "fp16", "int8"]),
    ("matmul.coopmat", "matmul", &["coopmat"]),
    ("matmul.fragments", "matmul", &["fragments", "emulated"]),
    ("attend.fragments", "attend", &["fragments", "emulated"]),
    ("attend.fused", "attend.fused", &["lanes", "subgroups"]),
    ("probe", "probe", &["fragments", "emulated"]),
    ("peak", "peak", &["fp32", "fp16", "int8", "coopmat"]),
];

/// `FORM` is that of the family's activations, as in `lib/quantized.glsl`.
fn defines(family: &str) -> &'static [(&'static str, Option<&'static str>)] {
    match family {
        "fp32" => &[("FORM", Some("1"))],
        "fp16" => &[("FORM", Some("2"))],
        "int8" => &[("FORM", Some("4"))],
        "coopmat" => &[("FORM", Some("2")), ("COOPMAT", Some("1"))],
        "fragments" => &[("FORM", Some("2")), ("SUBGROUP_OPERATIONS", Some("1"))],
        "emulated" => &[("FORM", Some("2")), ("EMULATED", Some("1"))],
        "subgroups" => &[("SUBGROUP_OPERATIONS", Some("1"))],
        _ => &[],
    }
}

/// Resolves includes from the crate's root. `quant/FORMAT.glsl` stands for the variant's format.
struct Includes<'a> {
    format: &'a str,
}

impl IncludeHandler for Includes<'_> {
    fn include(&mut self, _: IncludeType, name: &str, _: &str, _: usize) -> Option<IncludeResult> {
        let name = name.replace("FORMAT", self.format);
        Some(IncludeResult { data: fs::read_to_string(&name).ok()?, name })
    }
}

fn compile(source: &str, format: &str, family: &str) -> Result<Vec<u32>> {
    let target = Target::Vulkan { version: VulkanVersion::Vulkan1_1, spirv_version: SpirvVersion::SPIRV1_3 };
    let options = CompilerOptions { target, ..Default::default() };
    let source = ShaderSource::from(source.to_owned());
    let mut includes = Includes { format };
    let input = ShaderInput::new(&source, ShaderStage::Compute, &options, Some(defines(family)), Some(&mut includes))?;
    Ok(Compiler::acquire().ok_or("glslang did not start")?.create_shader(input)?.compile()?)
}

/// A bit for each binding that has a buffer which is not declared `readonly`.
fn writable_bindings(code: &[u32]) -> u8 {
    const HEADER_WORDS: usize = 5;
    const OP_TYPE_POINTER: u32 = 32;
    const OP_VARIABLE: u32 = 59;
    const OP_DECORATE: u32 = 71;
    const OP_MEMBER_DECORATE: u32 = 72;
    const NON_WRITABLE: u32 = 24;
    const BINDING: u32 = 33;
    // By id: each variable's binding; and the blocks, and pointers to blocks, that are read-only.
    let (mut bindings, mut read_only) = (HashMap::new(), HashSet::new());
    let (mut rest, mut writable) = (&code[HEADER_WORDS..], 0);
    while let Some(instruction) = rest.first().and_then(|first| rest.split_off(..(first >> 16) as usize)) {
        match (instruction[0] & 0xffff, &instruction[1..]) {
            (OP_DECORATE, &[variable, BINDING, binding]) => _ = bindings.insert(variable, binding),
            (OP_MEMBER_DECORATE, &[block, _, NON_WRITABLE]) => _ = read_only.insert(block),
            (OP_TYPE_POINTER, &[pointer, _, block]) if read_only.contains(&block) => _ = read_only.insert(pointer),
            (OP_VARIABLE, &[pointer, variable, ..]) if !read_only.contains(&pointer) => {
                writable |= bindings.get(&variable).map_or(0, |binding| 1 << binding);
            }
            _ => {}
        }
    }
    writable
}

/// The names and contents of a folder's files, in order.
fn read_folder(folder: &str) -> Result<Vec<(String, String)>> {
    println!("cargo::rerun-if-changed={folder}");
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        files.push((path.file_stem().unwrap_or_default().to_string_lossy().into_owned(), fs::read_to_string(&path)?));
    }
    files.sort();
    Ok(files)
}

/// The name, format and family of each module that is made from a source.
fn variants<'a>(stem: &str, source: &str, formats: &'a [(String, String)]) -> Vec<(String, &'a str, &'static str)> {
    let Some((_, op, families)) = FAMILIES.iter().find(|(source, ..)| *source == stem) else {
        return vec![(stem.into(), "", "")];
    };
    let mut all = Vec::new();
    for &family in *families {
        if !source.contains("lib/matmul.glsl") {
            all.push((format!("{op}.{family}"), "", family));
            continue;
        }
        let takes_f16 = *op == "matmul" && matches!(family, "coopmat" | "fragments" | "emulated");
        let has_kernel = |(format, include): &&(String, String)| {
            !include.contains("FLOAT_WEIGHTS") || family == "fp32" || format == "f16" && takes_f16
        };
        all.extend(
            formats
                .iter()
                .filter(has_kernel)
                .map(|(format, _)| (format!("{op}.{format}.{family}"), format.as_str(), family)),
        );
    }
    all
}

fn build(out: &Path) -> Result<()> {
    println!("cargo::rerun-if-changed=lib");
    let formats = read_folder("quant")?;
    let mut table = String::new();
    // Clippy runs this script again, in a folder of its own, and has no use for the modules.
    let sources = if cfg!(clippy) { Vec::new() } else { read_folder("ops")? };
    for (stem, source) in sources {
        for (name, format, family) in variants(&stem, &source, &formats) {
            let path = out.join(format!("{name}.spv"));
            let code = compile(&source, format, family).map_err(|error| format!("{name}: {error}"))?;
            fs::write(&path, Vec::from_iter(code.iter().flat_map(|word| word.to_le_bytes())))?;
            let writes = writable_bindings(&code);
            writeln!(table, "Module {{ name: {name:?}, writes: {writes}, bytes: include_bytes!({path:?}) }},")?;
        }
    }
    Ok(fs::write(out.join("table.rs"), format!("&[\n{table}]"))?)
}

fn main() {
    // Printed by hand because a returned error would escape the line breaks of the compiler's log.
    if let Err(error) = build(&PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default())) {
        eprintln!("{error}");
        std::process::exit(1);
    }
}
