//! What a physical device says about itself.

use std::sync::Arc;

use ash::vk;
use vkinfer_model::program::Target;
use vulkano::buffer::BufferUsage;
use vulkano::device::physical::{PhysicalDevice, PhysicalDeviceType};
use vulkano::device::{DeviceExtensions, QueueFamilyProperties, QueueFlags};
use vulkano::memory::MemoryHeapFlags;
use vulkano::{Version, VulkanObject};

use crate::features;
use crate::kernels::{Features, FragmentOrder};
use crate::sharing::Sharing;

const AMD: u32 = 0x1002;
const MAPPABLE_WINDOW: u64 = 256 << 20;

type Hide = fn(&mut Card);

/// What can be hidden, to rehearse another card or to avoid a driver's bug. Hiding that a driver is software gives it a
/// card's tile sizes.
const OPTIONAL: [(&str, Hide); 11] = [
    ("int8", |card| card.extensions.khr_shader_integer_dot_product = false),
    ("fp16", |card| card.extensions.khr_shader_float16_int8 = false),
    ("coopmat", |card| card.extensions.khr_cooperative_matrix = false),
    ("subgroups", |card| card.extensions.ext_subgroup_size_control = false),
    ("memory-budget", |card| card.free_memory = None),
    // Nothing is imported any more. Scripts may still name it.
    ("host-import", |_| ()),
    ("timeline", |card| card.extensions.khr_timeline_semaphore = false),
    ("single-pass", |card| card.features.single_pass = false),
    ("timestamps", |card| card.clock = None),
    ("unrolling", |card| card.unrolls = false),
    ("software", |card| card.features.software = false),
];

/// The most storage buffers that a kernel binds.
pub(crate) const BINDINGS: usize = 8;
pub(crate) const BUFFER_USAGE: BufferUsage =
    BufferUsage::STORAGE_BUFFER.union(BufferUsage::TRANSFER_SRC).union(BufferUsage::TRANSFER_DST);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CardKind {
    Discrete,
    Integrated,
    /// A driver that computes on the CPU.
    Software,
}

#[derive(Clone)]
pub struct Card {
    /// Its index in the Vulkan loader's list.
    pub index: usize,
    pub name: String,
    pub kind: CardKind,
    pub vendor: u32,
    pub product: u32,
    /// Its name and version.
    pub driver: String,
    /// As `0000:03:00.0`.
    pub pci_address: Option<String>,
    /// The largest device-local heap, or all heaps of an integrated GPU.
    pub memory: u64,
    /// What this process may still take of it, where the driver says.
    pub free_memory: Option<u64>,
    pub max_binding: u64,
    pub subgroup_size: u32,
    pub features: Features,
    /// Changes whenever the driver's compiler does.
    pub compiler: [u8; 16],
    pub rehearsal: Option<Rehearsal>,
    /// Without it, prefill and attention keep their loops rolled. They compute the same more slowly, and a software driver
    /// compiles them several times sooner.
    pub unrolls: bool,
    /// Why vkinfer cannot run on it.
    pub unusable: Option<String>,
    pub(crate) physical: Arc<PhysicalDevice>,
    pub(crate) queue_family: u32,
    /// Nanoseconds in a tick of the queue's timestamps, and their valid bits, if it has them.
    pub(crate) clock: Option<(f32, u32)>,
    /// The heaps that `memory` counts, best first, each with the bytes that may be taken of it.
    pub(crate) heaps: Vec<(u32, u64)>,
    /// Those that it offers, less any that were hidden.
    pub(crate) extensions: DeviceExtensions,
    pub(crate) sharing: Option<Sharing>,
}

/// An injected fault, for testing what follows from it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Rehearsal {
    /// Kernels whose names start with this are compiled to give wrong results.
    WrongKernels(String),
    /// A queue's submits after this many never end.
    Hang(u64),
    /// A queue's submits after this many are refused for lack of memory.
    OutOfMemory(u64),
}

impl From<&str> for Rehearsal {
    /// Reads `hang:20`, `oom:20`, or the start of some kernels' names.
    fn from(text: &str) -> Rehearsal {
        let submits = |prefix| text.strip_prefix(prefix)?.parse().ok();
        let fault = submits("hang:").map(Rehearsal::Hang).or(submits("oom:").map(Rehearsal::OutOfMemory));
        fault.unwrap_or_else(|| Rehearsal::WrongKernels(text.into()))
    }
}

impl Card {
    pub(crate) fn query(index: usize, physical: Arc<PhysicalDevice>) -> Card {
        let (properties, extensions) = (physical.properties(), *physical.supported_extensions());
        let (heaps, families) = (&physical.memory_properties().memory_heaps, physical.queue_family_properties());
        let queue_family = compute_family(families);
        let unusable = if physical.api_version() < Version::V1_1 {
            Some("its driver offers only Vulkan 1.0; update the driver".into())
        } else if queue_family.is_none() {
            Some("it has no compute queue".into())
        } else if (properties.max_per_stage_descriptor_storage_buffers as usize) < BINDINGS {
            Some(format!("it binds fewer than {BINDINGS} storage buffers"))
        } else {
            None
        };
        let kind = match properties.device_type {
            PhysicalDeviceType::Cpu => CardKind::Software,
            PhysicalDeviceType::IntegratedGpu => CardKind::Integrated,
            _ => CardKind::Discrete,
        };
        let usable = usable_heaps(heaps.iter().map(|heap| (heap.flags, heap.size)), kind);
        let free = free_memory(&physical);
        let room = |heap: usize| free.map_or(heaps[heap].size, |free| free[heap]);
        let driver = properties.driver_name.as_ref().zip(properties.driver_info.as_ref());
        let pci_address = || {
            let (domain, bus) = (properties.pci_domain?, properties.pci_bus?);
            Some(format!("{domain:04x}:{bus:02x}:{:02x}.{:x}", properties.pci_device?, properties.pci_function?))
        };
        let threads = properties.max_compute_work_group_invocations.min(properties.max_compute_work_group_size[0]);
        let compute_units = properties.shader_sm_count.or(properties.active_compute_unit_count);
        let basic_features = Features {
            software: kind == CardKind::Software,
            scalar_loads: properties.vendor_id == AMD,
            shared_memory: properties.max_compute_shared_memory_size as usize,
            max_threads: threads as usize,
            // Metal, under MoltenVK, does not order one workgroup's writes before another's reads.
            single_pass: !extensions.khr_portability_subset,
            compute_units: compute_units.filter(|&count| count > 0).map(|count| count as usize),
            ..Features::LEAST
        };
        let timestamp_bits = queue_family.and_then(|family| families[family as usize].timestamp_valid_bits);
        Card {
            index,
            name: properties.device_name.clone(),
            kind,
            vendor: properties.vendor_id,
            product: properties.device_id,
            driver: driver.map_or_else(
                || format!("version {:#x}", properties.driver_version),
                |(name, version)| format!("{name} {version}").trim().into(),
            ),
            pci_address: pci_address(),
            memory: usable.iter().map(|&heap| heaps[heap].size).sum(),
            free_memory: free.map(|_| usable.iter().map(|&heap| room(heap)).sum()),
            max_binding: u64::from(properties.max_storage_buffer_range)
                .min(properties.max_memory_allocation_size.unwrap_or(u64::MAX)),
            subgroup_size: properties.subgroup_size.unwrap_or(0),
            features: features::query(&physical, &extensions, basic_features),
            compiler: properties.pipeline_cache_uuid,
            rehearsal: None,
            unrolls: true,
            unusable,
            queue_family: queue_family.unwrap_or(0),
            clock: timestamp_bits.map(|bits| (properties.timestamp_period, bits)),
            heaps: usable.iter().map(|&heap| (heap as u32, room(heap))).collect(),
            extensions,
            sharing: None,
            physical,
        }
    }

    /// The card as it would be without one optional feature.
    pub fn without(mut self, feature: &str) -> Result<Card, String> {
        let unknown = || format!("{feature:?} is none of {}", OPTIONAL.map(|(name, _)| name).join(", "));
        let (_, hide) = OPTIONAL.iter().find(|(name, _)| *name == feature).ok_or_else(unknown)?;
        hide(&mut self);
        self.features = features::query(&self.physical, &self.extensions, self.features);
        Ok(self)
    }

    /// The card as if it had matrix units with the order of this name, which are then imitated.
    pub fn emulating(mut self, name: &str) -> Result<Card, String> {
        let known: Vec<_> = [32, 64].into_iter().flat_map(FragmentOrder::known).collect();
        let unknown =
            || format!("{name:?} is none of {}", Vec::from_iter(known.iter().map(ToString::to_string)).join(", "));
        self.features.emulated = Some(*known.iter().find(|order| order.to_string() == name).ok_or_else(unknown)?);
        Ok(self)
    }

    pub fn has_timeline_semaphores(&self) -> bool {
        self.extensions.khr_timeline_semaphore && self.physical.supported_features().timeline_semaphore
    }

    /// The card with its memory open to peers, if its driver allows that. It is not the default, because amdgpu may make
    /// cards that share a buffer take turns.
    pub fn sharing_memory(self) -> Card {
        Card { sharing: Sharing::query(&self.physical, BUFFER_USAGE), ..self }
    }

    /// Whether Vulkan lets each of the two try to import the other's memory. The driver may still refuse.
    pub fn is_peer_of(&self, other: &Card) -> bool {
        self.sharing.is_some() && self.sharing == other.sharing
    }

    pub fn has_timestamps(&self) -> bool {
        self.clock.is_some()
    }

    pub fn target(&self) -> Target {
        Target::Device { max_binding: self.max_binding, shares_memory: self.sharing.is_some() }
    }
}

/// For each heap, from `VK_EXT_memory_budget`, which `vulkano` does not read.
fn free_memory(physical: &PhysicalDevice) -> Option<[u64; vk::MAX_MEMORY_HEAPS]> {
    if physical.api_version() < Version::V1_1 || !physical.supported_extensions().ext_memory_budget {
        return None;
    }
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut memory = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
    // SAFETY: the device has Vulkan 1.1, and offers the extension of the chained structure.
    unsafe { (physical.instance().fns().v1_1.get_physical_device_memory_properties2)(physical.handle(), &mut memory) };
    Some(std::array::from_fn(|heap| budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap])))
}

/// Without a resizable BAR a card also has a small mappable heap, which is device-local too.
fn usable_heaps(heaps: impl Iterator<Item = (MemoryHeapFlags, u64)>, kind: CardKind) -> Vec<usize> {
    let mut ranked =
        Vec::from_iter(heaps.map(|(flags, size)| (flags.contains(MemoryHeapFlags::DEVICE_LOCAL), size)).enumerate());
    ranked.sort_by_key(|&(_, rank)| std::cmp::Reverse(rank));
    let is_usable = |place: usize, (is_local, size): (bool, u64)| {
        place == 0 || kind == CardKind::Integrated && (!is_local || size > MAPPABLE_WINDOW)
    };
    (0..ranked.len()).filter(|&place| is_usable(place, ranked[place].1)).map(|place| ranked[place].0).collect()
}

/// A family without graphics is preferred: work on it does not hold up the desktop.
fn compute_family(families: &[QueueFamilyProperties]) -> Option<u32> {
    let computing = (0..).zip(families).filter(|(_, family)| family.queue_flags.contains(QueueFlags::COMPUTE));
    computing.min_by_key(|(_, family)| family.queue_flags.contains(QueueFlags::GRAPHICS)).map(|(index, _)| index)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_integrated_gpu_uses_the_host_heap() {
        let local = MemoryHeapFlags::DEVICE_LOCAL;
        let heaps = [(local, 256 << 20), (MemoryHeapFlags::empty(), 64 << 30), (local, 8 << 30)];
        assert_eq!(usable_heaps(heaps.into_iter(), CardKind::Discrete), [2]);
        assert_eq!(usable_heaps(heaps.into_iter(), CardKind::Integrated), [2, 1]);
    }
}
