//! vkinfer's compute shaders as SPIR-V 1.3. Internal to vkinfer: nothing here is a stable API.

/// Every module, named `op`, `op.family` or `op.format.family`: for example `matvec.q4_k.int8`.
pub static MODULES: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/table.rs"));

pub fn spirv(name: &str) -> Option<Vec<u32>> {
    let (_, bytes) = MODULES.iter().find(|(other, _)| *other == name)?;
    Some(bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect())
}
