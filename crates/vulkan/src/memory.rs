use std::ptr::NonNull;
use std::sync::Arc;

use ash::vk;
use vkinfer_model::Fault;
use vkinfer_model::program::{Allocation, Home, Program};
use vkinfer_model::tensor_parallel::{ExchangeBuffer, ExchangeBuffers};
use vulkano::VulkanObject;
use vulkano::buffer::sys::RawBuffer;
use vulkano::buffer::{Buffer, BufferCreateInfo, BufferUsage};
use vulkano::memory::{
    DeviceMemory, ExternalMemoryHandleTypes, MemoryAllocateInfo, MemoryMapInfo, MemoryPropertyFlags as Flags,
    ResourceMemory,
};

use crate::Region;
use crate::device::{Device, Doing};

const HOST_POINTER: vk::ExternalMemoryHandleTypeFlags = vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;

/// One allocation, with one Vulkan buffer over all of it.
struct Block {
    buffer: Buffer,
    memory: Arc<DeviceMemory>,
    /// The pages behind it, if they were imported. They are unmapped only after the memory above is freed.
    imported: Option<Arc<ExchangeBuffer>>,
}

/// The best of the `allowed` memory types for a home. `types` have their heaps, and `heap` is the card's main one.
fn best_type(types: impl Iterator<Item = (u32, Flags)>, allowed: u32, heap: u32, home: Home) -> Option<u32> {
    let plain = Flags::DEVICE_LOCAL | Flags::HOST_VISIBLE | Flags::HOST_COHERENT | Flags::HOST_CACHED;
    let usable = (0..).zip(types).filter(|(index, (_, flags))| allowed >> index & 1 == 1 && plain.contains(*flags));
    let best = if home != Home::Local {
        // Reading uncached memory is about a hundred times slower.
        (usable.filter(|(_, (_, flags))| flags.contains(Flags::HOST_VISIBLE | Flags::HOST_COHERENT)))
            .min_by_key(|(_, (_, flags))| (!flags.contains(Flags::HOST_CACHED), flags.contains(Flags::DEVICE_LOCAL)))
    } else {
        (usable.filter(|(_, (index, flags))| *index == heap && flags.contains(Flags::DEVICE_LOCAL)))
            .min_by_key(|(_, (_, flags))| flags.contains(Flags::HOST_VISIBLE))
    };
    best.map(|(index, _)| index)
}

fn memory_type(device: &Device, allowed: u32, home: Home) -> Option<u32> {
    let types = device.card.physical.memory_properties().memory_types.iter();
    best_type(types.map(|kind| (kind.heap_index, kind.property_flags)), allowed, device.card.heap, home)
}

impl Block {
    fn new(device: &Device, Allocation { home, bytes }: Allocation) -> Result<Block, Fault> {
        let usage = BufferUsage::STORAGE_BUFFER | BufferUsage::TRANSFER_SRC | BufferUsage::TRANSFER_DST;
        let info = BufferCreateInfo { size: bytes, usage, ..Default::default() };
        let buffer = RawBuffer::new(device.inner.clone(), info).doing("allocating")?;
        let needs = buffer.memory_requirements();
        let memory_type_index = memory_type(device, needs.memory_type_bits, home)
            .ok_or_else(|| Fault::Device("it has no suitable memory type".into()))?;
        // `vulkano` would refuse this as a wrong call, where the planner can retreat from a lack of memory.
        let properties = device.card.physical.memory_properties();
        let heap = properties.memory_types[memory_type_index as usize].heap_index;
        if needs.layout.size() > properties.memory_heaps[heap as usize].size {
            return Err(Fault::OutOfMemory("allocating".into()));
        }
        let info = MemoryAllocateInfo { allocation_size: needs.layout.size(), memory_type_index, ..Default::default() };
        let mut memory = DeviceMemory::allocate(device.inner.clone(), info).doing("allocating")?;
        if home != Home::Local {
            memory.map(MemoryMapInfo { size: memory.allocation_size(), ..Default::default() }).doing("allocating")?;
        }
        if let Some(mapping) = memory.mapping_state() {
            // SAFETY: the whole allocation is mapped, and nothing uses it yet. Zeroing it makes every later read defined.
            unsafe { mapping.ptr().cast::<u8>().write_bytes(0, bytes as usize) };
        }
        let memory = Arc::new(memory);
        // SAFETY: this is the only resource that the memory is ever bound to.
        let whole = unsafe { ResourceMemory::new_dedicated_unchecked(memory.clone()) };
        let buffer = buffer.bind_memory(whole).map_err(|(error, ..)| error).doing("allocating")?;
        Ok(Block { buffer, memory, imported: None })
    }

    /// `None` wherever the driver cannot, or will not. `vulkano` has no call that imports host memory.
    fn import(device: &Device, Allocation { home, bytes }: Allocation, source: &Arc<ExchangeBuffer>) -> Option<Block> {
        let (mut pages, alignment) = (source.write(), device.card.import_alignment()?);
        let address = pages.as_mut_ptr().cast::<std::ffi::c_void>();
        if bytes > pages.len() as u64 || !(address.addr() as u64 | bytes).is_multiple_of(alignment) {
            return None;
        }
        let info = BufferCreateInfo {
            size: bytes,
            usage: BufferUsage::TRANSFER_SRC | BufferUsage::TRANSFER_DST,
            external_memory_handle_types: ExternalMemoryHandleTypes::HOST_ALLOCATION,
            ..Default::default()
        };
        let buffer = RawBuffer::new(device.inner.clone(), info).ok()?;
        let needs = Some(buffer.memory_requirements()).filter(|needs| needs.layout.size() <= bytes)?;
        let ask = device.inner.fns().ext_external_memory_host.get_memory_host_pointer_properties_ext;
        let mut offered = Default::default();
        // SAFETY: the device has the extension, and the address is that of whole, aligned pages.
        unsafe { ask(device.raw.handle(), HOST_POINTER, address, &mut offered) }.result().ok()?;
        let memory_type_index = memory_type(device, needs.memory_type_bits & offered.memory_type_bits, home)?;
        let mut import = vk::ImportMemoryHostPointerInfoEXT::default().handle_type(HOST_POINTER).host_pointer(address);
        let info = vk::MemoryAllocateInfo::default().allocation_size(bytes).memory_type_index(memory_type_index);
        // SAFETY: the pages are at least `bytes` long, and the block keeps them until this memory has been freed. The
        // memory suits the buffer, and goes to `vulkano` with the size and the type that it was made with.
        unsafe {
            let handle = device.raw.allocate_memory(&info.push_next(&mut import), None).ok()?;
            // `vulkano` does not count a handle that it is given, but uncounts it when dropped. After that it refuses to
            // allocate. So it gets only memory that is bound, and will live as long as the stage.
            if device.raw.bind_buffer_memory(buffer.handle(), handle, 0).is_err() {
                device.raw.free_memory(handle, None);
                return None;
            }
            let info = MemoryAllocateInfo { allocation_size: bytes, memory_type_index, ..Default::default() };
            let memory = DeviceMemory::from_handle(device.inner.clone(), handle, info).into();
            Some(Block { buffer: buffer.assume_bound(), memory, imported: Some(source.clone()) })
        }
    }
}

/// All of a program's allocations.
pub(crate) struct Memory(Vec<Block>);

impl Memory {
    pub fn new(device: &Device, program: &Program, exchange: Option<&ExchangeBuffers>) -> Result<Memory, Fault> {
        let block = |&allocation: &Allocation| {
            let source = exchange.and_then(|buffers| match allocation.home {
                Home::ExchangeInput => Some(&buffers.input),
                Home::ExchangeSums => Some(&buffers.partial_sums),
                Home::Local | Home::Transfer | Home::File => None,
            });
            let imported = source.and_then(|source| Block::import(device, allocation, source));
            imported.map_or_else(|| Block::new(device, allocation), Ok)
        };
        program.allocations.iter().map(block).collect::<Result<_, _>>().map(Memory)
    }

    /// The sum of the sizes passed to `vkAllocateMemory`.
    pub fn allocated_bytes(&self) -> u64 {
        self.0.iter().map(|block| block.memory.allocation_size()).sum()
    }

    pub fn whole(&self, allocation: usize) -> Region {
        Region { allocation, offset: 0, bytes: self.0[allocation].buffer.size() }
    }

    pub fn is_imported(&self, region: Region) -> bool {
        self.0[region.allocation].imported.is_some()
    }

    /// Panics unless the region is inside its allocation.
    pub fn describe(&self, Region { allocation, offset, bytes }: Region) -> vk::DescriptorBufferInfo {
        let buffer = &self.0[allocation].buffer;
        assert!(bytes > 0 && offset + bytes <= buffer.size());
        vk::DescriptorBufferInfo { buffer: buffer.handle(), offset, range: bytes }
    }

    /// Where a region is mapped, unless it is in the card's own memory or was imported.
    pub fn mapping(&self, region: Region) -> Option<NonNull<[u8]>> {
        let mapping = self.0[region.allocation].memory.mapping_state()?;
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
    }
}
