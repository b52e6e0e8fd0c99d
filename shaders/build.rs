//! Compiles every variant of every shader, and writes the table that `src/lib.rs` includes.

use std::error::Error;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

use glslang::include::{IncludeHandler, IncludeResult, IncludeType};
use glslang::{Compiler, CompilerOptions, ShaderInput, ShaderSource, ShaderStage, SpirvVersion, Target, VulkanVersion};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Each product's source, and its families with the form of their activations, as in `lib/prepared.glsl`.
const PRODUCTS: [(&str, &[(&str, &str)]); 3] = [
    ("matvec", &[("fp32", "1"), ("int8", "4")]),
    ("matmul", &[("fp32", "1"), ("fp16", "2"), ("int8", "4")]),
    ("matmul.coopmat", &[("coopmat", "2")]),
];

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

fn compile(source: &str, format: &str, form: Option<&str>) -> Result<Vec<u8>> {
    let target = Target::Vulkan { version: VulkanVersion::Vulkan1_1, spirv_version: SpirvVersion::SPIRV1_3 };
    let options = CompilerOptions { target, ..Default::default() };
    let source = ShaderSource::from(source.to_owned());
    let defines = Vec::from_iter(form.map(|form| ("FORM", Some(form))));
    let mut includes = Includes { format };
    let input = ShaderInput::new(&source, ShaderStage::Compute, &options, Some(&defines), Some(&mut includes))?;
    let words = Compiler::acquire().ok_or("glslang did not start")?.create_shader(input)?.compile()?;
    Ok(words.iter().flat_map(|word| word.to_le_bytes()).collect())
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

fn build(out: &Path) -> Result<()> {
    println!("cargo::rerun-if-changed=lib");
    let formats = read_folder("quant")?;
    let mut table = String::new();
    for (stem, source) in read_folder("ops")? {
        let mut variants = Vec::new();
        match PRODUCTS.iter().find(|(product, _)| *product == stem) {
            None => variants.push((stem, "", None)),
            Some((_, families)) => {
                let op = stem.split('.').next().unwrap_or_default();
                for ((format, include), (family, form)) in formats.iter().flat_map(|format| families.iter().map(move |family| (format, family))) {
                    let is_float = include.contains("FLOAT_WEIGHTS");
                    if !is_float || *family == "fp32" || (format.as_str(), *family) == ("f16", "coopmat") {
                        variants.push((format!("{op}.{format}.{family}"), format.as_str(), Some(*form)));
                    }
                }
            }
        }
        for (name, format, form) in variants {
            let path = out.join(format!("{name}.spv"));
            fs::write(&path, compile(&source, format, form).map_err(|error| format!("{name}: {error}"))?)?;
            writeln!(table, "({name:?}, include_bytes!({path:?})),")?;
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
