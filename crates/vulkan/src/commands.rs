//! Command buffers.

use std::sync::Arc;

use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stages};
use vkinfer_model::{Activity, Fault};

use crate::card::BINDINGS;
use crate::device::{Device, fault};
use crate::kernels::Dispatch;
use crate::memory::{Memory, Region};
use crate::pipelines::Pipelines;
use crate::timer::Timer;

const SETS_PER_POOL: u32 = 16;

/// One command buffer, recorded once, with the descriptors that it binds.
///
/// Every command waits for all that came before it on the queue. Nearly every operation reads what the last one
/// wrote, so finer barriers would remove almost none.
pub(crate) struct Commands {
    device: Arc<Device>,
    pool: vk::CommandPool,
    pub buffer: vk::CommandBuffer,
    descriptor_pools: Vec<vk::DescriptorPool>,
    sets: u32,
    pub timer: Option<Timer>,
}

/// A [`Commands`] that is still being recorded. The regions and pipelines given to it must outlive its submits.
pub(crate) struct Recorder(Commands);

impl Recorder {
    pub fn new(device: &Arc<Device>) -> Result<Recorder, Fault> {
        let (raw, failed) = (&device.raw, fault("recording"));
        let info = vk::CommandPoolCreateInfo::default().queue_family_index(device.card.queue_family);
        // SAFETY: the device was opened with this queue family.
        let pool = unsafe { raw.create_command_pool(&info, None) }.map_err(&failed)?;
        let mut commands = Commands {
            device: device.clone(),
            pool,
            buffer: Default::default(),
            descriptor_pools: Vec::new(),
            sets: 0,
            timer: None,
        };
        let info = vk::CommandBufferAllocateInfo::default().command_pool(pool).command_buffer_count(1);
        // SAFETY: the pool is new, and only this value reaches it.
        unsafe {
            commands.buffer = raw.allocate_command_buffers(&info).map_err(&failed)?[0];
            raw.begin_command_buffer(commands.buffer, &Default::default()).map_err(&failed)?;
        }
        Ok(Recorder(commands))
    }

    /// As [`Recorder::new`], but up to `timed` commands are timed on the device. Zero turns that off.
    pub fn timing(device: &Arc<Device>, timed: usize) -> Result<Recorder, Fault> {
        let mut recorder = Recorder::new(device)?;
        if timed > 0 {
            // SAFETY: the buffer is recording, and is dropped with the timer.
            recorder.0.timer = unsafe { Timer::start(device, recorder.0.buffer, timed) }?;
        }
        Ok(recorder)
    }

    fn mark(&mut self, activity: Activity, name: &str) {
        if let Some(timer) = &mut self.0.timer {
            // SAFETY: the buffer is the one that the timer started in, and is still recording.
            unsafe { timer.mark(self.0.buffer, activity, name) }
        }
    }

    fn barrier(&mut self, stage: Stages, access: Access) {
        let barrier = vk::MemoryBarrier::default().src_access_mask(Access::SHADER_WRITE | Access::TRANSFER_WRITE);
        let (before, barriers) = (Stages::COMPUTE_SHADER | Stages::TRANSFER, [barrier.dst_access_mask(access)]);
        // SAFETY: the buffer is recording.
        unsafe {
            self.0.device.raw.cmd_pipeline_barrier(
                self.0.buffer,
                before,
                stage,
                Default::default(),
                &barriers,
                &[],
                &[],
            )
        }
    }

    /// Copies `(from, to, bytes)` for each entry, all at once: they must not depend on each other.
    pub fn copy(&mut self, copies: &[(Region, Region, u64)]) {
        self.barrier(Stages::TRANSFER, Access::TRANSFER_READ | Access::TRANSFER_WRITE);
        self.copy_alongside(copies);
    }

    /// As [`Recorder::copy`], but free to overlap the earlier commands of this submit, which must not touch its bytes.
    pub fn copy_alongside(&mut self, copies: &[(Region, Region, u64)]) {
        for &(from, to, size) in copies {
            assert!(0 < size && size <= from.range.min(to.range));
            let copy = vk::BufferCopy { src_offset: from.offset, dst_offset: to.offset, size };
            // SAFETY: the buffer is recording, and the copy is inside both regions.
            unsafe { self.0.device.raw.cmd_copy_buffer(self.0.buffer, from.buffer, to.buffer, &[copy]) }
        }
        self.mark(Activity::Transfer, "copy");
    }

    pub fn fill(&mut self, region: Region, word: u32) {
        self.barrier(Stages::TRANSFER, Access::TRANSFER_WRITE);
        // SAFETY: the buffer is recording, and regions are whole words.
        unsafe { self.0.device.raw.cmd_fill_buffer(self.0.buffer, region.buffer, region.offset, region.range, word) }
    }

    pub fn dispatch(&mut self, pipelines: &mut Pipelines, memory: &Memory, dispatch: &Dispatch) -> Result<(), Fault> {
        let pipeline = pipelines.get(&dispatch.kernel)?;
        let regions: Vec<_> = dispatch.buffers.iter().map(|&id| memory.region(id)).collect();
        let set = self.descriptor_set(pipelines.set_layout, &regions)?;
        self.barrier(Stages::COMPUTE_SHADER, Access::SHADER_READ | Access::SHADER_WRITE);
        let (raw, buffer, [x, y, z]) = (&self.0.device.raw, self.0.buffer, dispatch.groups);
        let push = bytemuck::cast_slice(&dispatch.push);
        // SAFETY: the buffer is recording, and the set and the constants fit the layout that every pipeline has.
        // `kernels` derives each dispatch from the sizes of the buffers that it binds.
        unsafe {
            raw.cmd_bind_pipeline(buffer, vk::PipelineBindPoint::COMPUTE, pipeline);
            raw.cmd_bind_descriptor_sets(buffer, vk::PipelineBindPoint::COMPUTE, pipelines.layout, 0, &[set], &[]);
            raw.cmd_push_constants(buffer, pipelines.layout, vk::ShaderStageFlags::COMPUTE, 0, push);
            raw.cmd_dispatch(buffer, x, y, z);
        }
        self.mark(Activity::Kernel, &dispatch.name());
        Ok(())
    }

    fn descriptor_set(
        &mut self,
        layout: vk::DescriptorSetLayout,
        regions: &[Region],
    ) -> Result<vk::DescriptorSet, Fault> {
        assert!(regions.len() <= BINDINGS);
        let Commands { device, descriptor_pools, sets, .. } = &mut self.0;
        let kind = vk::DescriptorType::STORAGE_BUFFER;
        if sets.is_multiple_of(SETS_PER_POOL) {
            let sizes = [vk::DescriptorPoolSize { ty: kind, descriptor_count: SETS_PER_POOL * BINDINGS as u32 }];
            let info = vk::DescriptorPoolCreateInfo::default().max_sets(SETS_PER_POOL).pool_sizes(&sizes);
            // SAFETY: the sizes are not zero.
            descriptor_pools
                .push(unsafe { device.raw.create_descriptor_pool(&info, None) }.map_err(fault("recording"))?);
        }
        let (pool, layouts) = (descriptor_pools[descriptor_pools.len() - 1], [layout]);
        let info = vk::DescriptorSetAllocateInfo::default().descriptor_pool(pool).set_layouts(&layouts);
        // SAFETY: the pool has room, and only this value reaches it.
        let set = unsafe { device.raw.allocate_descriptor_sets(&info) }.map_err(fault("recording"))?[0];
        *sets += 1;
        let write = vk::WriteDescriptorSet::default().dst_set(set).descriptor_type(kind);
        let writes: Vec<_> =
            (0..).zip(regions.chunks(1)).map(|(at, region)| write.dst_binding(at).buffer_info(region)).collect();
        // SAFETY: the set is new, and the program keeps its regions aligned and within the binding limit.
        unsafe { device.raw.update_descriptor_sets(&writes, &[]) };
        Ok(set)
    }

    pub fn finish(mut self) -> Result<Commands, Fault> {
        self.barrier(Stages::HOST, Access::HOST_READ);
        // SAFETY: the buffer is recording.
        unsafe { self.0.device.raw.end_command_buffer(self.0.buffer) }.map_err(fault("recording"))?;
        Ok(self.0)
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        // SAFETY: `Queue::run` returns only once the commands have finished, or the device is lost or marked hung.
        self.device.release(|raw| unsafe {
            raw.destroy_command_pool(self.pool, None);
            self.descriptor_pools.iter().for_each(|&pool| raw.destroy_descriptor_pool(pool, None));
        });
    }
}
