//! What users are told of a device.

/// The kind of device that a [`DeviceInfo`] describes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DeviceKind {
    /// A card with memory of its own.
    Discrete,
    /// A GPU that shares the host's memory.
    Integrated,
    /// A Vulkan driver that runs on the CPU.
    Software,
    /// The CPU.
    #[default]
    Cpu,
    /// A card that Vulkan cannot see.
    Hidden,
}

impl std::fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A GPU or the CPU, whether or not vkinfer can use it.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// `vk0`, `vk1` and so on, `cpu`, or the PCI address of a card that Vulkan cannot see.
    pub id: String,
    /// What its driver calls it.
    pub name: String,
    /// What kind of device it is.
    pub kind: DeviceKind,
    /// The driver's name and version.
    pub driver: Option<String>,
    /// Its PCI address, such as `0000:03:00.0`.
    pub pci_address: Option<String>,
    /// The narrowest link between the card and the CPU, such as `PCIe 3.0 x16`.
    pub link: Option<String>,
    /// Whether a screen is connected to it.
    pub display: bool,
    /// Its memory, in bytes.
    pub memory_bytes: Option<u64>,
    /// Its free memory in bytes, if the driver reports that.
    pub free_bytes: Option<u64>,
    /// The optional features that it has and that kernels can use.
    pub features: Vec<String>,
    /// Whether the planner considers it when no devices are named.
    pub used: bool,
    /// Why it is not used by default, and how to change that.
    pub reason: Option<String>,
    /// Its speeds, once [`Machine::measure`](crate::Machine::measure) has run.
    pub measured: Option<Measured>,
}

/// What a device achieves with vkinfer's kernels.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Measured {
    /// Memory bandwidth reading Q4_K weights while decoding, in GB/s.
    pub weights_gbs: f64,
    /// Memory bandwidth reading the KV cache, in GB/s.
    pub cache_gbs: f64,
    /// Matmul throughput in prefill.
    pub prefill_tflops: f64,
    /// The overhead of dispatching one kernel, in microseconds.
    pub dispatch_us: f64,
    /// The round trip of handing it a token and getting the result, in microseconds.
    pub hop_us: f64,
    /// The bandwidth of copying activations to it and back, in GB/s.
    pub link_gbs: f64,
}
