use std::fs::File;
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use ash::vk;
use vkinfer_model::Fault;
use vkinfer_model::program::{Allocation, Home, Program};
use vulkano::VulkanObject;
use vulkano::buffer::sys::RawBuffer;
use vulkano::buffer::{Buffer, BufferCreateInfo};
use vulkano::memory::{
    DeviceMemory, ExternalMemoryHandleType as HandleType, ExternalMemoryHandleTypes as HandleTypes, MemoryAllocateInfo,
    MemoryImportInfo, MemoryMapInfo, MemoryPropertyFlags as Flags, ResourceMemory,
};

use crate::Region;
use crate::card::BUFFER_USAGE;
use crate::device::{Device, Doing};

/// One allocation, with one Vulkan buffer over all of it.
struct Block {
    buffer: Buffer,
    memory: Arc<DeviceMemory>,
}

/// A memory type's heap and flags.
type MemoryType = (u32, Flags);

fn memory_types(device: &Device) -> impl Iterator<Item = MemoryType> {
    device.card.physical.memory_properties().memory_types.iter().map(|kind| (kind.heap_index, kind.property_flags))
}

/// The `allowed` types that need no further feature, with their numbers.
fn usable_types(types: impl Iterator<Item = MemoryType>, allowed: u32) -> impl Iterator<Item = (u32, MemoryType)> {
    let plain = Flags::DEVICE_LOCAL | Flags::HOST_VISIBLE | Flags::HOST_COHERENT | Flags::HOST_CACHED;
    (0..).zip(types).filter(move |(index, (_, flags))| allowed >> index & 1 == 1 && plain.contains(*flags))
}

/// The best of the `allowed` memory types for a home. `heap` is where local memory is to be.
fn best_type(types: impl Iterator<Item = MemoryType>, allowed: u32, heap: u32, home: Home) -> Option<u32> {
    let usable = usable_types(types, allowed);
    let best = if home == Home::Transfer {
        // Reading uncached memory is about a hundred times slower.
        (usable.filter(|(_, (_, flags))| flags.contains(Flags::HOST_VISIBLE | Flags::HOST_COHERENT)))
            .min_by_key(|(_, (_, flags))| (!flags.contains(Flags::HOST_CACHED), flags.contains(Flags::DEVICE_LOCAL)))
    } else {
        // A GPU reads memory that the CPU caches more slowly.
        (usable.filter(|(_, (index, _))| *index == heap))
            .min_by_key(|(_, (_, flags))| (flags.contains(Flags::HOST_VISIBLE), flags.contains(Flags::HOST_CACHED)))
    };
    best.map(|(index, _)| index)
}

/// The memory types as which a dma-buf can be imported. `vulkano`'s call would leak the descriptor.
#[cfg(unix)]
fn dma_buf_types(device: &Device, file: &File) -> Result<u32, vk::Result> {
    let (mut properties, kind) = (vk::MemoryFdPropertiesKHR::default(), vk::ExternalMemoryHandleTypeFlags::DMA_BUF_EXT);
    let query = device.inner.fns().khr_external_memory_fd.get_memory_fd_properties_khr;
    // SAFETY: a device that shares dma-bufs has the extension. The file is one, and stays open during the call.
    unsafe { query(device.inner.handle(), kind, std::os::fd::AsRawFd::as_raw_fd(file), &mut properties) }.result()?;
    Ok(properties.memory_type_bits)
}

#[cfg(not(unix))]
fn dma_buf_types(_: &Device, _: &File) -> Result<u32, vk::Result> {
    Err(vk::Result::ERROR_INVALID_EXTERNAL_HANDLE)
}

fn unbound_buffer(device: &Device, size: u64, external_memory_handle_types: HandleTypes) -> Result<RawBuffer, Fault> {
    let info = BufferCreateInfo { size, usage: BUFFER_USAGE, external_memory_handle_types, ..Default::default() };
    RawBuffer::new(device.inner.clone(), info).doing("allocating")
}

impl Block {
    fn new(device: &Device, Allocation { home, bytes }: Allocation, heap: u32) -> Result<Block, Fault> {
        let sharing = device.card.sharing.filter(|_| home == Home::Shared);
        let export_handle_types = sharing.map(|sharing| sharing.handle_type.into()).unwrap_or_default();
        let buffer = unbound_buffer(device, bytes, export_handle_types)?;
        let needs = buffer.memory_requirements();
        let memory_type_index = best_type(memory_types(device), needs.memory_type_bits, heap, home)
            .ok_or_else(|| Fault::Device("it has no suitable memory type".into()))?;
        // `vulkano` would refuse this as a wrong call, where the planner can retreat from a lack of memory.
        let properties = device.card.physical.memory_properties();
        let heap = properties.memory_types[memory_type_index as usize].heap_index;
        if needs.layout.size() > properties.memory_heaps[heap as usize].size {
            return Err(Fault::OutOfMemory("allocating".into()));
        }
        let info = MemoryAllocateInfo {
            allocation_size: needs.layout.size(),
            memory_type_index,
            export_handle_types,
            ..Default::default()
        };
        let mut memory = DeviceMemory::allocate(device.inner.clone(), info).doing("allocating")?;
        if home == Home::Transfer {
            memory.map(MemoryMapInfo { size: memory.allocation_size(), ..Default::default() }).doing("allocating")?;
        }
        if let Some(mapping) = memory.mapping_state() {
            // SAFETY: the whole allocation is mapped, and nothing uses it yet. Zeroing it makes every later read defined.
            unsafe { mapping.ptr().cast::<u8>().write_bytes(0, bytes as usize) };
        }
        Block::bound(buffer, memory)
    }

    /// The same memory, as a peer reaches it. It lives until both have dropped it.
    fn imported_by(&self, device: &Device) -> Result<Block, Fault> {
        const DOING: &str = "importing another card's memory";
        let unsuitable = || Fault::Device("it has no memory type for another card's memory".into());
        let handle_type = device.card.sharing.ok_or_else(unsuitable)?.handle_type;
        let buffer = unbound_buffer(device, self.buffer.size(), handle_type.into())?;
        let file = self.memory.export_fd(handle_type).doing(DOING)?;
        let memory_type_index = if handle_type == HandleType::DmaBuf {
            let allowed = dma_buf_types(device, &file).doing(DOING)? & buffer.memory_requirements().memory_type_bits;
            usable_types(memory_types(device), allowed).next().ok_or_else(unsuitable)?.0
        } else {
            self.memory.memory_type_index()
        };
        let info = MemoryAllocateInfo {
            allocation_size: self.memory.allocation_size(),
            memory_type_index,
            ..Default::default()
        };
        let handle = MemoryImportInfo::Fd { handle_type, file };
        // SAFETY: the file is new, and is given away. The size is the original's, which is not dedicated to a buffer.
        // The type is the original's for an opaque handle, and for a dma-buf one that the driver has named.
        Block::bound(buffer, unsafe { DeviceMemory::import(device.inner.clone(), info, handle) }.doing(DOING)?)
    }

    fn bound(buffer: RawBuffer, memory: DeviceMemory) -> Result<Block, Fault> {
        let memory = Arc::new(memory);
        // SAFETY: this is the only resource that the memory is ever bound to on its device.
        let whole = unsafe { ResourceMemory::new_dedicated_unchecked(memory.clone()) };
        let buffer = buffer.bind_memory(whole).map_err(|(error, ..)| error).doing("allocating")?;
        Ok(Block { buffer, memory })
    }
}

/// The first heap that has room. Failing that it is the last, and the driver has the last word.
fn take_room(heaps: &mut [(u32, u64)], bytes: u64) -> u32 {
    let place = heaps.iter().position(|&(_, room)| room >= bytes).unwrap_or(heaps.len().saturating_sub(1));
    heaps.get_mut(place).map_or(0, |(heap, room)| {
        *room = room.saturating_sub(bytes);
        *heap
    })
}

pub(crate) struct Memory {
    /// The program's allocations.
    own: Vec<Block>,
    /// Those of peers, which are numbered after them.
    imported: OnceLock<Vec<Block>>,
}

impl Memory {
    pub fn new(device: &Device, program: &Program) -> Result<Memory, Fault> {
        let mut heaps = device.card.heaps.clone();
        let block = |&allocation: &Allocation| {
            let local_bytes = if allocation.home == Home::Transfer { 0 } else { allocation.bytes };
            Block::new(device, allocation, take_room(&mut heaps, local_bytes))
        };
        Ok(Memory { own: program.allocations.iter().map(block).collect::<Result<_, _>>()?, imported: OnceLock::new() })
    }

    /// Takes regions of [shared](Home::Shared) allocations on cards that are [peers](crate::Card::is_peer_of) of this
    /// one, and returns them as regions here. It can be done once.
    pub fn import<'a>(
        &self,
        device: &Device,
        peers: impl Iterator<Item = (&'a Memory, Region)>,
    ) -> Result<Vec<Region>, Fault> {
        let (mut blocks, mut regions) = (Vec::new(), Vec::new());
        for (peer, region) in peers {
            regions.push(Region { allocation: self.own.len() + blocks.len(), ..region });
            blocks.push(peer.own[region.allocation].imported_by(device)?);
        }
        self.imported.set(blocks).map_err(|_| Fault::Internal("a rank was connected twice".into()))?;
        Ok(regions)
    }

    fn block(&self, allocation: usize) -> &Block {
        let imported = self.imported.get().map_or(&[][..], Vec::as_slice);
        self.own.get(allocation).unwrap_or_else(|| &imported[allocation - self.own.len()])
    }

    /// The sum of the sizes passed to `vkAllocateMemory`.
    pub fn allocated_bytes(&self) -> u64 {
        self.own.iter().map(|block| block.memory.allocation_size()).sum()
    }

    pub fn whole(&self, allocation: usize) -> Region {
        Region { allocation, offset: 0, bytes: self.block(allocation).buffer.size() }
    }

    /// Panics unless the region is inside its allocation.
    pub fn describe(&self, Region { allocation, offset, bytes }: Region) -> vk::DescriptorBufferInfo {
        let buffer = &self.block(allocation).buffer;
        assert!(bytes > 0 && offset + bytes <= buffer.size());
        vk::DescriptorBufferInfo { buffer: buffer.handle(), offset, range: bytes }
    }

    /// Where a region is mapped, unless it is in the card's own memory.
    pub fn mapping(&self, region: Region) -> Option<NonNull<[u8]>> {
        let mapping = self.block(region.allocation).memory.mapping_state()?;
        mapping.slice(region.offset..region.offset + region.bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_a_resizable_bar_weights_go_to_the_large_heap() {
        let visible = Flags::HOST_VISIBLE | Flags::HOST_COHERENT;
        let types = [
            (2, Flags::DEVICE_LOCAL | visible),
            (1, visible),
            (0, Flags::DEVICE_LOCAL | Flags::DEVICE_COHERENT),
            (0, Flags::DEVICE_LOCAL),
            (1, visible | Flags::HOST_CACHED),
        ];
        let best = |allowed, home| best_type(types.into_iter(), allowed, 0, home);
        assert_eq!(
            [best(!0, Home::Local), best(!0, Home::Transfer), best(0b1111, Home::Transfer)],
            [3, 4, 1].map(Some)
        );
        assert_eq!(best_type(types.into_iter(), !0, 1, Home::Local), Some(1));
    }

    #[test]
    fn a_dma_buf_is_not_imported_as_a_type_that_needs_a_feature() {
        let local =
            [Flags::DEVICE_COHERENT, Flags::PROTECTED, Flags::empty()].map(|extra| (0, Flags::DEVICE_LOCAL | extra));
        let first = |allowed| usable_types(local.into_iter(), allowed).next().map(|(index, _)| index);
        assert_eq!([first(0b111), first(0b011)], [Some(2), None]);
    }

    #[test]
    fn allocations_spill_to_the_next_heap_and_then_overfill_the_last() {
        let mut heaps = [(2, 10), (0, 20)];
        assert_eq!([6, 6, 4, 14, 1].map(|bytes| take_room(&mut heaps, bytes)), [2, 0, 2, 0, 0]);
    }
}
