//! What a physical device says about itself.

use std::ffi::{CStr, CString};
use std::sync::Arc;

use ash::{amd, ext, khr, nv, vk};
use vkinfer_model::program::Target;

use crate::Instance;
use crate::kernels::{Features, FragmentOrder};

const AMD: u32 = 0x1002;

/// What can be hidden, to rehearse another card or to avoid a driver's bug, with its extension if it has one.
/// Hiding that a driver is software gives it a card's tile sizes.
const OPTIONAL: [(&str, Option<&CStr>); 9] = [
    ("int8", Some(khr::shader_integer_dot_product::NAME)),
    ("fp16", Some(khr::shader_float16_int8::NAME)),
    ("coopmat", Some(khr::cooperative_matrix::NAME)),
    ("subgroups", Some(ext::subgroup_size_control::NAME)),
    ("memory-budget", Some(ext::memory_budget::NAME)),
    ("host-import", Some(ext::external_memory_host::NAME)),
    ("single-pass", None),
    ("timestamps", None),
    ("software", None),
];

/// The most storage buffers that a kernel binds.
pub(crate) const BINDINGS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CardKind {
    Discrete,
    Integrated,
    /// A driver that computes on the processor.
    Software,
}

#[derive(Clone)]
pub struct Card {
    /// The place in the loader's list.
    pub index: usize,
    pub name: String,
    pub kind: CardKind,
    pub vendor: u32,
    pub product: u32,
    /// Its name and version.
    pub driver: String,
    /// As `0000:03:00.0`.
    pub pci_address: Option<String>,
    /// The largest device-local heap.
    pub memory: u64,
    /// What this process may still take of it, where the driver says.
    pub free_memory: Option<u64>,
    pub max_binding: u64,
    pub subgroup_size: u32,
    pub features: Features,
    /// Changes whenever the driver's compiler does.
    pub compiler: [u8; 16],
    /// Kernels whose names start with this are compiled to give wrong results, which rehearses a faulty driver.
    /// With `hang:20`, a queue's submits after that many report no end.
    pub broken: Option<String>,
    /// Why vkinfer cannot run on it.
    pub unusable: Option<String>,
    pub(crate) instance: Arc<Instance>,
    pub(crate) handle: vk::PhysicalDevice,
    pub(crate) queue_family: u32,
    /// Nanoseconds in a tick of the queue's timestamps, and their valid bits, if it has them.
    pub(crate) clock: Option<(f32, u32)>,
    pub(crate) heap: u32,
    pub(crate) memory_types: Vec<vk::MemoryType>,
    extensions: Vec<CString>,
}

fn text(text: Result<&CStr, std::ffi::FromBytesUntilNulError>) -> String {
    text.unwrap_or_default().to_string_lossy().into_owned()
}

impl Card {
    pub(crate) fn rehearses_hang(&self, submits: u64) -> bool {
        let good = self.broken.as_deref().and_then(|name| name.strip_prefix("hang:")?.parse::<u64>().ok());
        good.is_some_and(|good| submits > good)
    }

    pub(crate) fn query(instance: Arc<Instance>, index: usize, handle: vk::PhysicalDevice) -> Card {
        // SAFETY: `handle` came from this instance, and these queries are all in Vulkan 1.0.
        let (properties, memory, families, extensions) = unsafe {
            (
                instance.raw.get_physical_device_properties(handle),
                instance.raw.get_physical_device_memory_properties(handle),
                instance.raw.get_physical_device_queue_family_properties(handle),
                instance.raw.enumerate_device_extension_properties(handle).unwrap_or_default(),
            )
        };
        let (limits, heap, queue_family) = (properties.limits, largest_local_heap(&memory), compute_family(&families));
        let unusable = if properties.api_version < vk::API_VERSION_1_1 {
            Some("its driver offers only Vulkan 1.0; update the driver".into())
        } else if queue_family.is_none() {
            Some("it has no compute queue".into())
        } else if (limits.max_per_stage_descriptor_storage_buffers as usize) < BINDINGS {
            Some(format!("it binds fewer than {BINDINGS} storage buffers"))
        } else {
            None
        };
        let mut card = Card {
            index,
            name: text(properties.device_name_as_c_str()),
            kind: match properties.device_type {
                vk::PhysicalDeviceType::CPU => CardKind::Software,
                vk::PhysicalDeviceType::INTEGRATED_GPU => CardKind::Integrated,
                _ => CardKind::Discrete,
            },
            vendor: properties.vendor_id,
            product: properties.device_id,
            driver: format!("version {:#x}", properties.driver_version),
            pci_address: None,
            memory: memory.memory_heaps[heap].size,
            free_memory: None,
            max_binding: limits.max_storage_buffer_range.into(),
            subgroup_size: 0,
            features: Features {
                software: properties.device_type == vk::PhysicalDeviceType::CPU,
                scalar_loads: properties.vendor_id == AMD,
                shared_memory: limits.max_compute_shared_memory_size as usize,
                max_threads: limits.max_compute_work_group_invocations.min(limits.max_compute_work_group_size[0])
                    as usize,
                ..Features::LEAST
            },
            compiler: properties.pipeline_cache_uuid,
            broken: None,
            unusable,
            instance,
            handle,
            queue_family: queue_family.unwrap_or(0),
            clock: queue_family
                .map(|family| (limits.timestamp_period, families[family as usize].timestamp_valid_bits))
                .filter(|(_, bits)| *bits > 0),
            heap: heap as u32,
            memory_types: memory.memory_types_as_slice().to_vec(),
            extensions: extensions
                .iter()
                .filter_map(|each| each.extension_name_as_c_str().ok().map(Into::into))
                .collect(),
        };
        if card.unusable.is_none() {
            card.query_extensions();
        }
        card
    }

    pub(crate) fn has(&self, extension: &CStr) -> bool {
        self.extensions.iter().any(|own| own.as_c_str() == extension)
    }

    /// The card as it would be without one optional feature.
    pub fn without(mut self, feature: &str) -> Result<Card, String> {
        let unknown = || format!("{feature:?} is none of {}", OPTIONAL.map(|(name, _)| name).join(", "));
        match OPTIONAL.iter().find(|(name, _)| *name == feature).ok_or_else(unknown)?.1 {
            Some(extension) => self.extensions.retain(|own| own.as_c_str() != extension),
            None if feature == "timestamps" => self.clock = None,
            None if feature == "single-pass" => self.features.single_pass = false,
            None => self.features.software = false,
        }
        if self.unusable.is_none() {
            self.query_extensions();
        }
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

    /// What host memory must be aligned to, if it can be imported for copies.
    pub(crate) fn import_alignment(&self) -> Option<u64> {
        let mut import = vk::PhysicalDeviceExternalMemoryHostPropertiesEXT::default();
        let mut chain = vk::PhysicalDeviceProperties2::default().push_next(&mut import);
        // SAFETY: the device has Vulkan 1.1, and the chained structure belongs to an extension that it offers.
        let ask = || unsafe { self.instance.raw.get_physical_device_properties2(self.handle, &mut chain) };
        self.has(ext::external_memory_host::NAME).then(ask).map(|()| import.min_imported_host_pointer_alignment)
    }

    pub fn has_timestamps(&self) -> bool {
        self.clock.is_some()
    }

    fn query_extensions(&mut self) {
        let mut subgroup = vk::PhysicalDeviceSubgroupProperties::default();
        let mut maintenance = vk::PhysicalDeviceMaintenance3Properties::default();
        let mut driver = vk::PhysicalDeviceDriverProperties::default();
        let mut pci = vk::PhysicalDevicePCIBusInfoPropertiesEXT::default();
        let mut dot = vk::PhysicalDeviceShaderIntegerDotProductProperties::default();
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut nvidia = vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV::default();
        let mut radeon = vk::PhysicalDeviceShaderCoreProperties2AMD::default();
        let mut properties =
            vk::PhysicalDeviceProperties2::default().push_next(&mut subgroup).push_next(&mut maintenance);
        let mut memory = vk::PhysicalDeviceMemoryProperties2::default();
        if self.has(khr::driver_properties::NAME) {
            properties = properties.push_next(&mut driver);
        }
        if self.has(ext::pci_bus_info::NAME) {
            properties = properties.push_next(&mut pci);
        }
        if self.has(khr::shader_integer_dot_product::NAME) {
            properties = properties.push_next(&mut dot);
        }
        if self.has(nv::shader_sm_builtins::NAME) {
            properties = properties.push_next(&mut nvidia);
        }
        if self.has(amd::shader_core_properties2::NAME) {
            properties = properties.push_next(&mut radeon);
        }
        if self.has(ext::memory_budget::NAME) {
            memory = memory.push_next(&mut budget);
        }
        // SAFETY: the device has Vulkan 1.1, and each chained structure belongs to an extension that it offers.
        unsafe {
            self.instance.raw.get_physical_device_properties2(self.handle, &mut properties);
            self.instance.raw.get_physical_device_memory_properties2(self.handle, &mut memory);
        }

        self.subgroup_size = subgroup.subgroup_size;
        self.max_binding = self.max_binding.min(maintenance.max_memory_allocation_size);
        self.features =
            crate::features::query(self, dot.integer_dot_product4x8_bit_packed_signed_accelerated == vk::TRUE);
        let operations = vk::SubgroupFeatureFlags::ARITHMETIC | vk::SubgroupFeatureFlags::SHUFFLE;
        self.features.subgroup_operations =
            self.features.full_subgroups.is_some() && subgroup.supported_operations.contains(operations);
        // Metal, under MoltenVK, does not order one workgroup's writes before another's reads.
        self.features.single_pass &= !self.has(khr::portability_subset::NAME);
        let units = nvidia.shader_sm_count.max(radeon.active_compute_unit_count) as usize;
        self.features.compute_units = (units > 0).then_some(units);
        if self.has(khr::driver_properties::NAME) {
            let both = format!("{} {}", text(driver.driver_name_as_c_str()), text(driver.driver_info_as_c_str()));
            self.driver = both.trim().into();
        }
        if self.has(ext::pci_bus_info::NAME) {
            let address =
                format!("{:04x}:{:02x}:{:02x}.{:x}", pci.pci_domain, pci.pci_bus, pci.pci_device, pci.pci_function);
            self.pci_address = Some(address);
        }
        let heap = self.heap as usize;
        self.free_memory = self
            .has(ext::memory_budget::NAME)
            .then(|| budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap]));
    }

    pub fn target(&self) -> Target {
        Target::Device { max_binding: self.max_binding }
    }
}

/// Without a resizable BAR a card also has a small mappable heap, which is device-local too.
fn largest_local_heap(memory: &vk::PhysicalDeviceMemoryProperties) -> usize {
    let heaps = memory.memory_heaps_as_slice().iter().enumerate();
    let rank = |heap: &vk::MemoryHeap| (heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL), heap.size);
    heaps.max_by_key(|(_, heap)| rank(heap)).map_or(0, |(index, _)| index)
}

/// A family without graphics is preferred: work on it does not hold up the desktop.
fn compute_family(families: &[vk::QueueFamilyProperties]) -> Option<u32> {
    let computing = (0..).zip(families).filter(|(_, family)| family.queue_flags.contains(vk::QueueFlags::COMPUTE));
    computing.min_by_key(|(_, family)| family.queue_flags.contains(vk::QueueFlags::GRAPHICS)).map(|(index, _)| index)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_small_mappable_heap_and_the_host_heap_are_passed_over() {
        let heap = |size, flags| vk::MemoryHeap { size, flags };
        let local = vk::MemoryHeapFlags::DEVICE_LOCAL;
        let heaps = [heap(256 << 20, local), heap(64 << 30, vk::MemoryHeapFlags::empty()), heap(8 << 30, local)];
        assert_eq!(largest_local_heap(&vk::PhysicalDeviceMemoryProperties::default().memory_heaps(&heaps)), 2);
    }
}
