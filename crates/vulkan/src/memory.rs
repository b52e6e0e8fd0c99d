use std::sync::Arc;
use std::sync::atomic::Ordering;

use ash::ext;
use ash::vk::{self, BufferUsageFlags as Usage, MemoryPropertyFlags as Flags};
use vkinfer_model::Fault;
use vkinfer_model::program::{Allocation, BufferId, Home, Program};
use vkinfer_model::tensor::{Tray, Trays};

use crate::device::{Device, fault};

/// One allocation, with one Vulkan buffer over all of it.
pub(crate) struct Block {
    device: Arc<Device>,
    pub buffer: vk::Buffer,
    memory: vk::DeviceMemory,
    pub bytes: u64,
    /// Null unless the block is host memory of the driver's own.
    mapped: *mut u8,
    /// The memory behind it, if that was imported.
    pub tray: Option<Arc<Tray>>,
}

// SAFETY: the mapping is reached only through `&mut self`, and Vulkan's handles may move between threads.
unsafe impl Send for Block {}

/// The best of the `allowed` memory types for a home, where `heap` is the card's main heap.
fn memory_type(types: &[vk::MemoryType], allowed: u32, heap: u32, home: Home) -> Option<u32> {
    let plain = Flags::DEVICE_LOCAL | Flags::HOST_VISIBLE | Flags::HOST_COHERENT | Flags::HOST_CACHED;
    let usable =
        (0..).zip(types).filter(|(index, kind)| allowed >> index & 1 == 1 && plain.contains(kind.property_flags));
    let has = |kind: &vk::MemoryType, flags| kind.property_flags.contains(flags);
    let best = if home != Home::Local {
        // Reading uncached memory is about a hundred times slower.
        (usable.filter(|(_, kind)| has(kind, Flags::HOST_VISIBLE | Flags::HOST_COHERENT)))
            .min_by_key(|(_, kind)| (!has(kind, Flags::HOST_CACHED), has(kind, Flags::DEVICE_LOCAL)))
    } else {
        (usable.filter(|(_, kind)| kind.heap_index == heap && has(kind, Flags::DEVICE_LOCAL)))
            .min_by_key(|(_, kind)| has(kind, Flags::HOST_VISIBLE))
    };
    best.map(|(index, _)| index)
}

const IMPORTED: vk::ExternalMemoryHandleTypeFlags = vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;

impl Block {
    /// With no memory yet.
    fn unbound(device: &Arc<Device>, info: vk::BufferCreateInfo) -> Result<Block, Fault> {
        // SAFETY: the size is not zero.
        let buffer = unsafe { device.raw.create_buffer(&info, None) }.map_err(fault("allocating"))?;
        let (memory, mapped) = (vk::DeviceMemory::null(), std::ptr::null_mut());
        Ok(Block { device: device.clone(), buffer, memory, bytes: info.size, mapped, tray: None })
    }

    /// `None` wherever the driver cannot, or will not.
    fn import(device: &Arc<Device>, Allocation { home, bytes }: Allocation, tray: &Arc<Tray>) -> Option<Block> {
        let (raw, card, mut pages) = (&device.raw, &device.card, tray.write());
        let (address, alignment) = (pages.as_mut_ptr().cast::<std::ffi::c_void>(), card.import_alignment()?);
        if bytes > pages.len() as u64 || !(address.addr() as u64 | bytes).is_multiple_of(alignment) {
            return None;
        }
        let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(IMPORTED);
        let info = vk::BufferCreateInfo::default().size(bytes).usage(Usage::TRANSFER_SRC | Usage::TRANSFER_DST);
        let (mut block, mut offered) =
            (Block::unbound(device, info.push_next(&mut external)).ok()?, Default::default());
        let functions = ext::external_memory_host::Device::new(&card.instance.raw, raw);
        // SAFETY: the device has the extension, and the address is that of whole, aligned pages of at least `bytes`.
        // The block keeps them until its memory has been freed. The memory is bound once, to a buffer that it suits.
        unsafe {
            (functions.fp().get_memory_host_pointer_properties_ext)(raw.handle(), IMPORTED, address, &mut offered)
                .result()
                .ok()?;
            let needs = Some(raw.get_buffer_memory_requirements(block.buffer)).filter(|needs| needs.size <= bytes)?;
            let kind =
                memory_type(&card.memory_types, needs.memory_type_bits & offered.memory_type_bits, card.heap, home)?;
            let mut source = vk::ImportMemoryHostPointerInfoEXT::default().handle_type(IMPORTED).host_pointer(address);
            let info = vk::MemoryAllocateInfo::default().allocation_size(bytes).memory_type_index(kind);
            (block.memory, block.tray) =
                (raw.allocate_memory(&info.push_next(&mut source), None).ok()?, Some(tray.clone()));
            raw.bind_buffer_memory(block.buffer, block.memory, 0).ok()?;
        }
        device.allocated_bytes.fetch_add(bytes, Ordering::Relaxed);
        Some(block)
    }

    pub fn new(device: &Arc<Device>, Allocation { home, bytes }: Allocation) -> Result<Block, Fault> {
        let (raw, card, refused) = (&device.raw, &device.card, &fault("allocating"));
        let usage = Usage::STORAGE_BUFFER | Usage::TRANSFER_SRC | Usage::TRANSFER_DST;
        let mut block = Block::unbound(device, vk::BufferCreateInfo::default().size(bytes).usage(usage))?;
        let buffer = block.buffer;
        // SAFETY: the buffer is this device's.
        let needs = unsafe { raw.get_buffer_memory_requirements(buffer) };
        let kind = memory_type(&card.memory_types, needs.memory_type_bits, card.heap, home)
            .ok_or_else(|| Fault::Device("it has no suitable memory type".into()))?;
        let info = vk::MemoryAllocateInfo::default().allocation_size(needs.size).memory_type_index(kind);
        // SAFETY: the type and the size are those that the buffer asks for, and the memory is bound once.
        unsafe {
            block.memory = raw.allocate_memory(&info, None).map_err(refused)?;
            device.allocated_bytes.fetch_add(info.allocation_size, Ordering::Relaxed);
            raw.bind_buffer_memory(buffer, block.memory, 0).map_err(refused)?;
        }
        if home != Home::Local {
            // SAFETY: the memory is host-visible and not yet mapped. Zeroing it makes every later read defined.
            unsafe {
                block.mapped =
                    raw.map_memory(block.memory, 0, vk::WHOLE_SIZE, Default::default()).map_err(refused)?.cast();
                block.mapped.write_bytes(0, bytes as usize);
            }
        }
        Ok(block)
    }

    /// Part of a block in host memory, aligned for words if `range` is.
    ///
    /// # Safety
    /// No submitted work may use this range while the slice lives.
    pub unsafe fn host(&mut self, range: std::ops::Range<usize>) -> &mut [u8] {
        assert!(!self.mapped.is_null() && range.start <= range.end && range.end as u64 <= self.bytes);
        // SAFETY: the range is inside the mapping, which is coherent, and the caller keeps the device away from it.
        unsafe { std::slice::from_raw_parts_mut(self.mapped.add(range.start), range.len()) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: submitted work is always waited for before its buffers are dropped. A null memory is ignored.
        self.device.release(|raw| unsafe {
            raw.destroy_buffer(self.buffer, None);
            raw.free_memory(self.memory, None);
        });
    }
}

/// A run of bytes in a block.
pub(crate) type Region = vk::DescriptorBufferInfo;

/// All of a program's allocations.
pub(crate) struct Memory {
    pub blocks: Vec<Block>,
    regions: Vec<Region>,
    transfer: usize,
}

impl Memory {
    pub fn new(device: &Arc<Device>, program: &Program, trays: Option<&Trays>) -> Result<Memory, Fault> {
        let transfer = program.scratch.transfer.ok_or_else(|| Fault::Device("the program is for the host".into()))?;
        let block = |&own: &Allocation| {
            let tray = trays.and_then(|trays| match own.home {
                Home::InputTray => Some(&trays.input),
                Home::OutputTray => Some(&trays.output),
                Home::Local | Home::Transfer | Home::File => None,
            });
            tray.and_then(|tray| Block::import(device, own, tray)).map_or_else(|| Block::new(device, own), Ok)
        };
        let blocks = program.allocations.iter().map(block).collect::<Result<Vec<_>, _>>()?;
        let regions = (program.buffers.iter())
            .map(|buffer| Region {
                buffer: blocks[buffer.allocation].buffer,
                offset: buffer.offset,
                range: buffer.bytes,
            })
            .collect();
        Ok(Memory { blocks, regions, transfer: program.buffer(transfer).allocation })
    }

    pub fn region(&self, id: BufferId) -> Region {
        self.regions[id.0]
    }

    pub fn transfer(&mut self) -> &mut Block {
        &mut self.blocks[self.transfer]
    }

    /// The transfer buffer from `offset` on.
    pub fn transfer_region(&self, offset: usize) -> Region {
        let block = &self.blocks[self.transfer];
        Region { buffer: block.buffer, offset: offset as u64, range: block.bytes - offset as u64 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_a_resizable_bar_weights_go_to_the_large_heap() {
        let kind = |heap_index, property_flags| vk::MemoryType { property_flags, heap_index };
        let visible = Flags::HOST_VISIBLE | Flags::HOST_COHERENT;
        let types = [
            kind(2, Flags::DEVICE_LOCAL | visible),
            kind(1, visible),
            kind(0, Flags::DEVICE_LOCAL | Flags::DEVICE_COHERENT_AMD),
            kind(0, Flags::DEVICE_LOCAL),
            kind(1, visible | Flags::HOST_CACHED),
        ];
        assert_eq!(memory_type(&types, !0, 0, Home::Local), Some(3));
        assert_eq!(memory_type(&types, !0, 0, Home::Transfer), Some(4));
        assert_eq!(memory_type(&types, 0b1111, 0, Home::Transfer), Some(1));
    }
}
