use std::sync::Arc;

use ash::vk;
use vkinfer_model::Fault;
use vulkano::device::{DeviceCreateInfo, QueueCreateInfo};
use vulkano::{Validated, VulkanError, VulkanObject};

use crate::sharing::Sharing;
use crate::{Card, features};

/// An opened card.
pub(crate) struct Device {
    pub inner: Arc<vulkano::device::Device>,
    /// The same device, for the calls that are made through `ash`.
    pub raw: ash::Device,
    pub card: Card,
}

/// Turns the failure of a call, through `vulkano` or `ash`, into a fault that says what was being done.
pub(crate) trait Doing<T> {
    fn doing(self, what: &str) -> Result<T, Fault>;
}

impl<T> Doing<T> for Result<T, VulkanError> {
    fn doing(self, what: &str) -> Result<T, Fault> {
        self.map_err(|error| match error {
            VulkanError::OutOfDeviceMemory | VulkanError::OutOfHostMemory => Fault::OutOfMemory(what.into()),
            VulkanError::DeviceLost => Fault::Device(format!(
                "the device was lost while {what}; the kernel log (dmesg) may say why it was reset"
            )),
            other => Fault::Device(format!("the driver reported {other:?} while {what}")),
        })
    }
}

impl<T> Doing<T> for Result<T, vk::Result> {
    fn doing(self, what: &str) -> Result<T, Fault> {
        self.map_err(VulkanError::from).doing(what)
    }
}

impl<T> Doing<T> for Result<T, Validated<VulkanError>> {
    fn doing(self, what: &str) -> Result<T, Fault> {
        match self {
            Ok(value) => Ok(value),
            Err(Validated::Error(error)) => Err(error).doing(what),
            Err(Validated::ValidationError(cause)) => {
                Err(Fault::Device(format!("a call was refused while {what}: {cause}")))
            }
        }
    }
}

impl Device {
    /// Returns it with its one queue. With `statistics`, the driver can be asked what it made of a kernel.
    pub fn open(card: &Card, statistics: bool) -> Result<(Arc<Device>, Arc<vulkano::device::Queue>), Fault> {
        if let Some(reason) = &card.unusable {
            return Err(Fault::Device(reason.clone()));
        }
        if statistics && !card.extensions.khr_pipeline_executable_properties {
            return Err(Fault::Device("its driver gives no statistics of kernels".into()));
        }
        let (mut enabled_extensions, mut enabled_features) = features::switches(&card.features);
        enabled_extensions |= card.sharing.map(Sharing::extensions).unwrap_or_default();
        enabled_extensions.khr_timeline_semaphore = card.has_timeline_semaphores();
        enabled_features.timeline_semaphore = card.has_timeline_semaphores();
        enabled_extensions.khr_pipeline_executable_properties = statistics;
        enabled_features.pipeline_executable_info = statistics;
        let queue = QueueCreateInfo { queue_family_index: card.queue_family, queues: vec![1.0], ..Default::default() };
        let info = DeviceCreateInfo {
            queue_create_infos: vec![queue],
            enabled_extensions,
            enabled_features,
            ..Default::default()
        };
        let (inner, mut queues) = vulkano::device::Device::new(card.physical.clone(), info).doing("opening it")?;
        let queue = queues.next().ok_or_else(|| Fault::Device("it gave no queue".into()))?;
        let fns = inner.fns();
        let raw = ash::Device::from_parts_1_3(
            inner.handle(),
            fns.v1_0.clone(),
            fns.v1_1.clone(),
            fns.v1_2.clone(),
            fns.v1_3.clone(),
        );
        Ok((Arc::new(Device { inner, raw, card: card.clone() }), queue))
    }
}
