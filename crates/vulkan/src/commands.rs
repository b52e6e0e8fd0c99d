//! Command buffers that are recorded once and replayed. Barriers are derived from what each command reads and writes.

use std::sync::Arc;

use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stages};
use vkinfer_model::{Activity, Fault};
use vulkano::VulkanObject;
use vulkano::pipeline::ComputePipeline;

use crate::card::BINDINGS;
use crate::device::{Device, Doing};
use crate::kernels::Dispatch;
use crate::memory::Memory;
use crate::pipelines::{PUSH_BYTES, Pipelines};
use crate::timer::Timer;
use crate::{Region, Unordered};

const SETS_PER_POOL: u32 = 16;

/// One command buffer. It keeps all that its commands use alive, and a queue keeps it alive while it may be running.
pub(crate) struct Commands {
    device: Arc<Device>,
    memory: Arc<Memory>,
    pipelines: Vec<Arc<ComputePipeline>>,
    pool: vk::CommandPool,
    buffer: vk::CommandBuffer,
    descriptor_pools: Vec<vk::DescriptorPool>,
    /// The mapped memory that it touches, which the host must leave alone while it runs.
    pub mapped: Vec<Region>,
    pub timer: Option<Timer>,
}

/// A [`Commands`] that is still being recorded.
pub(crate) struct Recorder {
    commands: Commands,
    sets: u32,
    unordered: Unordered,
    /// The kinds of command that wait for the last barrier.
    waiting: Stages,
}

/// The two ends of passing memory to a peer. The way back needs neither, since its content is then of no use.
#[derive(Clone, Copy)]
pub(crate) enum Ownership {
    /// After the copies that write it.
    Release,
    /// Before the kernels that read it.
    Acquire,
}

impl Commands {
    pub fn handle(&self) -> vk::CommandBuffer {
        self.buffer
    }
}

impl Recorder {
    /// Up to `timed` commands are timed on the device. Zero turns that off.
    pub fn new(device: &Arc<Device>, memory: &Arc<Memory>, timed: usize) -> Result<Recorder, Fault> {
        let timer = if timed > 0 { Timer::new(device, timed)? } else { None };
        let (raw, info) =
            (&device.raw, vk::CommandPoolCreateInfo::default().queue_family_index(device.card.queue_family));
        // SAFETY: the device was opened with this queue family.
        let pool = unsafe { raw.create_command_pool(&info, None) }.doing("recording")?;
        let (pipelines, buffer, descriptor_pools, mapped) = Default::default();
        let (device, memory) = (device.clone(), memory.clone());
        let mut commands = Commands { device, memory, pipelines, pool, buffer, descriptor_pools, mapped, timer };
        let info = vk::CommandBufferAllocateInfo::default().command_pool(pool).command_buffer_count(1);
        // SAFETY: the pool is new, and only this value reaches it. A timer exists only where the queue has timestamps.
        unsafe {
            commands.buffer = raw.allocate_command_buffers(&info).doing("recording")?[0];
            raw.begin_command_buffer(commands.buffer, &Default::default()).doing("recording")?;
            if let Some(Timer { pool, .. }) = &commands.timer {
                raw.cmd_reset_query_pool(commands.buffer, pool.handle(), 0, pool.query_count());
                raw.cmd_write_timestamp(commands.buffer, Stages::BOTTOM_OF_PIPE, pool.handle(), 0);
            }
        }
        let mut recorder = Recorder { commands, sets: 0, unordered: Unordered::default(), waiting: Stages::empty() };
        // What earlier submits touch is not known here. Behind a gate, the host may have written since the submit.
        recorder.barrier_after((Stages::HOST, Access::HOST_WRITE), Stages::COMPUTE_SHADER | Stages::TRANSFER);
        Ok(recorder)
    }

    /// Copies the whole of each first region to the start of the second.
    pub fn copy(&mut self, copies: &[(Region, Region)]) {
        for &(from, to) in copies {
            let to = to.part(0, from.bytes);
            assert!(!from.overlaps(to));
            self.order(Stages::TRANSFER, &[(from, false), (to, true)]);
            let Commands { device, memory, buffer, .. } = &self.commands;
            let (source, target) = (memory.describe(from), memory.describe(to));
            let copy = vk::BufferCopy { src_offset: source.offset, dst_offset: target.offset, size: from.bytes };
            // SAFETY: the buffer is recording, and the regions are inside their buffers and apart.
            unsafe { device.raw.cmd_copy_buffer(*buffer, source.buffer, target.buffer, &[copy]) }
        }
        self.mark(Activity::Transfer, || "copy".into());
    }

    pub fn fill(&mut self, region: Region, word: u32) {
        assert!((region.offset | region.bytes).is_multiple_of(4));
        self.order(Stages::TRANSFER, &[(region, true)]);
        let Commands { device, memory, buffer, .. } = &self.commands;
        let target = memory.describe(region);
        // SAFETY: the buffer is recording, and the region is whole words inside its buffer.
        unsafe { device.raw.cmd_fill_buffer(*buffer, target.buffer, target.offset, target.range, word) }
    }

    pub fn dispatch(&mut self, pipelines: &mut Pipelines, dispatch: &Dispatch) -> Result<(), Fault> {
        let (pipeline, layout) = (pipelines.get(&dispatch.kernel)?, pipelines.layout.handle());
        let set = self.descriptor_set(pipelines.layout.set_layouts()[0].handle(), dispatch.bindings())?;
        self.order(Stages::COMPUTE_SHADER, &dispatch.accesses());
        let (raw, buffer) = (&self.commands.device.raw, self.commands.buffer);
        let ([x, y, z], arguments) = (dispatch.groups, dispatch.arguments());
        assert!(arguments.len() <= PUSH_BYTES);
        // SAFETY: the buffer is recording, and the set and the arguments fit the layout that every pipeline has. Only
        // `kernels` can make a dispatch, and it derives each from the sizes of the buffers that it binds.
        unsafe {
            raw.cmd_bind_pipeline(buffer, vk::PipelineBindPoint::COMPUTE, pipeline.handle());
            raw.cmd_bind_descriptor_sets(buffer, vk::PipelineBindPoint::COMPUTE, layout, 0, &[set], &[]);
            if !arguments.is_empty() {
                raw.cmd_push_constants(buffer, layout, vk::ShaderStageFlags::COMPUTE, 0, arguments);
            }
            raw.cmd_dispatch(buffer, x, y, z);
        }
        self.commands.pipelines.push(pipeline);
        self.mark(Activity::Kernel, || dispatch.name());
        Ok(())
    }

    /// Does nothing on a card that shares no memory.
    pub fn pass_ownership(&mut self, end: Ownership, regions: &[Region]) {
        let Commands { device, memory, buffer, .. } = &self.commands;
        let Some(sharing) = device.card.sharing else { return };
        let (own, peer) = (device.card.queue_family, sharing.peer_family());
        let families =
            |from, to| vk::BufferMemoryBarrier::default().src_queue_family_index(from).dst_queue_family_index(to);
        let (earlier, later, barrier) = match end {
            Ownership::Release => {
                (Stages::TRANSFER, Stages::BOTTOM_OF_PIPE, families(own, peer).src_access_mask(Access::TRANSFER_WRITE))
            }
            Ownership::Acquire => {
                (Stages::ALL_COMMANDS, Stages::COMPUTE_SHADER, families(peer, own).dst_access_mask(Access::SHADER_READ))
            }
        };
        let parts = regions.iter().map(|&region| memory.describe(region));
        let barriers =
            Vec::from_iter(parts.map(|part| barrier.buffer(part.buffer).offset(part.offset).size(part.range)));
        // SAFETY: the buffer is recording, and the device was opened with what the peer's family needs.
        unsafe { device.raw.cmd_pipeline_barrier(*buffer, earlier, later, Default::default(), &[], &barriers, &[]) };
    }

    pub fn finish(mut self) -> Result<Arc<Commands>, Fault> {
        self.barrier(Stages::HOST);
        // SAFETY: the buffer is recording.
        unsafe { self.commands.device.raw.end_command_buffer(self.commands.buffer) }.doing("recording")?;
        Ok(Arc::new(self.commands))
    }

    /// Puts a barrier before a command, unless it is independent of all since the last one.
    fn order(&mut self, stage: Stages, accesses: &[(Region, bool)]) {
        if !self.waiting.contains(stage) || self.unordered.conflicts_with(accesses) {
            self.barrier(stage);
        }
        self.unordered.add(accesses);
        let Commands { memory, mapped, .. } = &mut self.commands;
        mapped.extend(accesses.iter().map(|&(region, _)| region).filter(|&region| memory.mapping(region).is_some()));
    }

    /// Later commands of these kinds wait for all earlier ones.
    fn barrier(&mut self, waiting: Stages) {
        self.barrier_after(Default::default(), waiting);
    }

    fn barrier_after(&mut self, (also, writes): (Stages, Access), waiting: Stages) {
        let kinds = [
            (Stages::COMPUTE_SHADER, Access::SHADER_READ | Access::SHADER_WRITE),
            (Stages::TRANSFER, Access::TRANSFER_READ | Access::TRANSFER_WRITE),
            (Stages::HOST, Access::HOST_READ),
        ];
        let accesses = kinds.into_iter().filter(|&(stage, _)| waiting.contains(stage)).map(|(_, access)| access);
        let barrier = vk::MemoryBarrier::default()
            .src_access_mask(Access::SHADER_WRITE | Access::TRANSFER_WRITE | writes)
            .dst_access_mask(accesses.fold(Access::empty(), |all, access| all | access));
        let (Commands { device, buffer, .. }, earlier) =
            (&self.commands, Stages::COMPUTE_SHADER | Stages::TRANSFER | also);
        // SAFETY: the buffer is recording.
        unsafe { device.raw.cmd_pipeline_barrier(*buffer, earlier, waiting, Default::default(), &[barrier], &[], &[]) };
        self.waiting = waiting;
        self.unordered.clear();
    }

    /// Names the commands since the last mark.
    fn mark(&mut self, activity: Activity, name: impl FnOnce() -> String) {
        let Commands { device, buffer, timer: Some(timer), .. } = &mut self.commands else { return };
        timer.labels.push((activity, name()));
        let query = timer.labels.len() as u32;
        assert!(query < timer.pool.query_count());
        // SAFETY: the buffer is recording, and starts by resetting this query.
        unsafe { device.raw.cmd_write_timestamp(*buffer, Stages::BOTTOM_OF_PIPE, timer.pool.handle(), query) }
    }

    fn descriptor_set(
        &mut self,
        layout: vk::DescriptorSetLayout,
        regions: &[Region],
    ) -> Result<vk::DescriptorSet, Fault> {
        assert!(regions.len() <= BINDINGS);
        let Commands { device, memory, descriptor_pools, .. } = &mut self.commands;
        let kind = vk::DescriptorType::STORAGE_BUFFER;
        if self.sets.is_multiple_of(SETS_PER_POOL) {
            let sizes = [vk::DescriptorPoolSize { ty: kind, descriptor_count: SETS_PER_POOL * BINDINGS as u32 }];
            let info = vk::DescriptorPoolCreateInfo::default().max_sets(SETS_PER_POOL).pool_sizes(&sizes);
            // SAFETY: the sizes are not zero.
            descriptor_pools.push(unsafe { device.raw.create_descriptor_pool(&info, None) }.doing("recording")?);
        }
        let (pool, layouts) = (descriptor_pools[descriptor_pools.len() - 1], [layout]);
        let info = vk::DescriptorSetAllocateInfo::default().descriptor_pool(pool).set_layouts(&layouts);
        // SAFETY: the pool has room, and only this value reaches it.
        let set = unsafe { device.raw.allocate_descriptor_sets(&info) }.doing("recording")?[0];
        self.sets += 1;
        let buffers = Vec::from_iter(regions.iter().map(|&region| memory.describe(region)));
        let write = vk::WriteDescriptorSet::default().dst_set(set).descriptor_type(kind);
        let writes =
            Vec::from_iter((0..).zip(buffers.chunks(1)).map(|(at, info)| write.dst_binding(at).buffer_info(info)));
        // SAFETY: the set is new, and the program keeps its regions aligned and within the binding limit.
        unsafe { device.raw.update_descriptor_sets(&writes, &[]) };
        Ok(set)
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        // SAFETY: a queue holds an `Arc` of every command buffer that may be running, so this one is not.
        unsafe {
            self.device.raw.destroy_command_pool(self.pool, None);
            self.descriptor_pools.iter().for_each(|&pool| self.device.raw.destroy_descriptor_pool(pool, None));
        }
    }
}
