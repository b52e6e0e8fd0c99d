//! Lists the files of `src/families`, so that a new family needs a new file and nothing else.

use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=src/families");
    let folder = fs::read_dir(Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("src/families"))?;
    let mut paths = folder.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "rs"));
    paths.sort();
    let (mut modules, mut table) = (String::new(), String::new());
    for path in paths {
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        writeln!(modules, "#[path = {path:?}]\nmod {name};")?;
        write!(table, "({name}::ARCHITECTURES, {name}::model), ")?;
    }
    let source = format!("{modules}const FAMILIES: &[(&[&str], Family)] = &[{table}];\n");
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("families.rs"), source)?)
}
