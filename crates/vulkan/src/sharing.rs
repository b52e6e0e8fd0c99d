//! Memory handles, through which one card writes to another's memory (peer to peer).

use vulkano::buffer::{BufferUsage, ExternalBufferInfo};
use vulkano::device::DeviceExtensions;
use vulkano::device::physical::PhysicalDevice;
use vulkano::memory::ExternalMemoryHandleType as HandleType;

/// How a card exports its memory, and imports that of others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sharing {
    pub handle_type: HandleType,
    driver: [u8; 16],
    /// An opaque handle is valid only on the physical device that it came from. A dma-buf has no such limit.
    only_device: Option<[u8; 16]>,
}

impl Sharing {
    pub fn query(physical: &PhysicalDevice, usage: BufferUsage) -> Option<Sharing> {
        let works = |handle_type| {
            let info = ExternalBufferInfo { usage, ..ExternalBufferInfo::handle_type(handle_type) };
            let memory = physical.external_buffer_properties(info).map(|buffer| buffer.external_memory_properties);
            memory.is_ok_and(|memory| memory.exportable && memory.importable && !memory.dedicated_only)
        };
        let properties = physical.properties();
        Sharing::best(physical.supported_extensions(), works, properties.driver_uuid?, properties.device_uuid?)
    }

    fn best(
        offered: &DeviceExtensions,
        works: impl Fn(HandleType) -> bool,
        driver: [u8; 16],
        device: [u8; 16],
    ) -> Option<Sharing> {
        [(HandleType::DmaBuf, None), (HandleType::OpaqueFd, Some(device))]
            .map(|(handle_type, only_device)| Sharing { handle_type, driver, only_device })
            .into_iter()
            .find(|sharing| offered.contains(&sharing.extensions()) && works(sharing.handle_type))
    }

    pub fn extensions(self) -> DeviceExtensions {
        let is_dma_buf = self.handle_type == HandleType::DmaBuf;
        DeviceExtensions {
            khr_external_memory_fd: true,
            ext_external_memory_dma_buf: is_dma_buf,
            ext_queue_family_foreign: is_dma_buf,
            ..DeviceExtensions::empty()
        }
    }

    /// The queue family that stands for a peer in a transfer of ownership.
    pub fn peer_family(self) -> u32 {
        if self.only_device.is_some() { ash::vk::QUEUE_FAMILY_EXTERNAL } else { ash::vk::QUEUE_FAMILY_FOREIGN_EXT }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn different_cards_share_memory_only_by_dma_buf_and_on_one_driver() {
        let opaque = DeviceExtensions { khr_external_memory_fd: true, ..DeviceExtensions::empty() };
        let unowned = DeviceExtensions { ext_external_memory_dma_buf: true, ..opaque };
        let all = DeviceExtensions { ext_queue_family_foreign: true, ..unowned };
        let card = |offered, driver, device| Sharing::best(offered, |_| true, [driver; 16], [device; 16]).unwrap();
        assert_eq!(card(&all, 1, 1), card(&all, 1, 2));
        assert_ne!(card(&all, 1, 1), card(&all, 2, 2));
        assert_eq!(card(&all, 1, 1).peer_family(), u32::MAX - 2, "VK_QUEUE_FAMILY_FOREIGN_EXT");
        for offered in [&opaque, &unowned] {
            assert_ne!(card(offered, 1, 1), card(offered, 1, 2));
            assert_eq!(card(offered, 1, 1).peer_family(), u32::MAX - 1, "VK_QUEUE_FAMILY_EXTERNAL");
        }
        let only_opaque_works = Sharing::best(&all, |kind| kind == HandleType::OpaqueFd, [1; 16], [1; 16]);
        assert_eq!(only_opaque_works, Some(card(&opaque, 1, 1)));
        assert_eq!(Sharing::best(&DeviceExtensions::empty(), |_| true, [1; 16], [1; 16]), None);
    }
}
