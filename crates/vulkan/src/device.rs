use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use ash::{ext, khr, vk};
use vkinfer_model::Fault;

use crate::Card;
use crate::features::Switches;

/// An opened card. Whatever is made from it holds an `Arc` of it, so it is destroyed last.
pub(crate) struct Device {
    pub raw: ash::Device,
    pub card: Card,
    /// The sum of the sizes passed to `vkAllocateMemory`.
    pub allocated_bytes: AtomicU64,
    hung: AtomicBool,
}

/// Describes a failed call.
pub(crate) fn fault(doing: &'static str) -> impl Fn(vk::Result) -> Fault {
    move |result| match result {
        // A driver that overcommits refuses at the first submit, not at the allocation.
        vk::Result::ERROR_OUT_OF_DEVICE_MEMORY | vk::Result::ERROR_OUT_OF_HOST_MEMORY => Fault::OutOfMemory { doing },
        vk::Result::ERROR_DEVICE_LOST => {
            Fault::Device(format!("the device was lost while {doing}; the kernel log (dmesg) may say why it was reset"))
        }
        other => Fault::Device(format!("the driver reported {other:?} while {doing}")),
    }
}

impl Device {
    /// With `statistics`, the driver can be asked what it made of a kernel.
    pub fn open(card: &Card, statistics: bool) -> Result<Arc<Device>, Fault> {
        if let Some(reason) = &card.unusable {
            return Err(Fault::Device(reason.clone()));
        }
        let queues =
            [vk::DeviceQueueCreateInfo::default().queue_family_index(card.queue_family).queue_priorities(&[1.0])];
        if statistics && !card.has(khr::pipeline_executable_properties::NAME) {
            return Err(Fault::Device("its driver gives no statistics of kernels".into()));
        }
        let mut switches = Switches::default();
        let (mut extensions, mut features) = switches.enable(&card.features, statistics);
        extensions.extend(
            [khr::portability_subset::NAME, ext::external_memory_host::NAME].into_iter().filter(|name| card.has(name)),
        );
        let extensions: Vec<_> = extensions.iter().map(|name| name.as_ptr()).collect();
        let info = vk::DeviceCreateInfo::default().queue_create_infos(&queues).enabled_extension_names(&extensions);
        // SAFETY: the card offers this queue family, these extensions and these features.
        let raw = unsafe { card.instance.raw.create_device(card.handle, &info.push_next(&mut features), None) };
        let raw = raw.map_err(fault("opening it"))?;
        Ok(Arc::new(Device {
            raw,
            card: card.clone(),
            allocated_bytes: AtomicU64::new(0),
            hung: AtomicBool::new(false),
        }))
    }

    /// Records that work was submitted and never finished.
    pub fn mark_hung(&self) {
        self.hung.store(true, Ordering::Relaxed);
    }

    /// Runs a destructor, unless the device hung: it may still be using the objects, and freeing them could block.
    pub fn release(&self, destroy: impl FnOnce(&ash::Device)) {
        if !self.hung.load(Ordering::Relaxed) {
            destroy(&self.raw);
        }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if *self.hung.get_mut() {
            // An instance must outlive its devices.
            std::mem::forget(self.card.instance.clone());
        }
        // SAFETY: everything made from the device held an `Arc` of it, so all of that is gone.
        self.release(|raw| unsafe { raw.destroy_device(None) });
    }
}
