//! Compiles every variant of every shader, and writes the table that `src/lib.rs` includes.

use std::error::Error;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

use glslang::include::{IncludeHandler, IncludeResult, IncludeType};
use glslang::{Compiler, CompilerOptions, ShaderInput, ShaderSource, ShaderStage, SpirvVersion, Target, VulkanVersion};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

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

fn compile(source: &str, format: &str, int8: bool) -> Result<Vec<u8>> {
    let target = Target::Vulkan { version: VulkanVersion::Vulkan1_1, spirv_version: SpirvVersion::SPIRV1_3 };
    let options = CompilerOptions { target, ..Default::default() };
    let source = ShaderSource::from(source.to_owned());
    let defines = [("INT8", Some(if int8 { "1" } else { "0" }))];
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
    for (op, source) in read_folder("ops")? {
        let mut variants = Vec::new();
        if source.contains("lib/product.glsl") {
            for (format, include) in &formats {
                variants.push((format!("{op}.{format}.fp32"), format.as_str(), false));
                if !include.contains("FLOAT_WEIGHTS") {
                    variants.push((format!("{op}.{format}.int8"), format.as_str(), true));
                }
            }
        } else if source.contains("lib/prepare.glsl") {
            variants.extend([(format!("{op}.fp32"), "", false), (format!("{op}.int8"), "", true)]);
        } else {
            variants.push((op, "", false));
        }
        for (name, format, int8) in variants {
            let path = out.join(format!("{name}.spv"));
            fs::write(&path, compile(&source, format, int8).map_err(|error| format!("{name}: {error}"))?)?;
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
