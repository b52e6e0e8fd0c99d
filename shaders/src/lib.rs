//! vkinfer's compute shaders as SPIR-V 1.3. Internal to vkinfer: nothing here is a stable API.

#[derive(Hash)]
pub struct Module {
    /// `op`, `op.family` or `op.format.family`: for example `matvec.q4_k.int8`.
    pub name: &'static str,
    /// A bit for each binding that it may write. Barriers are derived from these.
    pub writes: u8,
    bytes: &'static [u8],
}

pub static MODULES: &[Module] = include!(concat!(env!("OUT_DIR"), "/table.rs"));

impl Module {
    pub fn named(name: &str) -> Option<&'static Module> {
        MODULES.iter().find(|module| module.name == name)
    }

    pub fn code(&self) -> Vec<u32> {
        self.bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect()
    }
}
