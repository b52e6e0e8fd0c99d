use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use ash::vk;
use rayon::prelude::*;
use vkinfer_model::Fault;
use vkinfer_shaders::Module;
use vulkano::descriptor_set::layout::{
    DescriptorSetLayout, DescriptorSetLayoutBinding, DescriptorSetLayoutCreateInfo, DescriptorType,
};
use vulkano::pipeline::cache::{PipelineCache, PipelineCacheCreateInfo};
use vulkano::pipeline::compute::ComputePipelineCreateInfo;
use vulkano::pipeline::layout::{PipelineLayoutCreateInfo, PushConstantRange};
use vulkano::pipeline::{ComputePipeline, PipelineLayout, PipelineShaderStageCreateInfo};
use vulkano::shader::{EntryPoint, ShaderModule, ShaderModuleCreateInfo, ShaderStages};
use vulkano::{VulkanError, VulkanObject};

use crate::Rehearsal;
use crate::card::BINDINGS;
use crate::device::{Device, Doing};
use crate::kernels::Kernel;

/// Vulkan guarantees this many.
pub(crate) const PUSH_BYTES: usize = 128;

/// What a driver has compiled, in a form that only that driver can read.
#[derive(Clone, Default)]
pub struct CacheData(Vec<u8>);

impl CacheData {
    /// # Safety
    /// The bytes are exactly those of a `CacheData` from the same card and driver. Drivers may crash on any others.
    pub unsafe fn from_bytes(bytes: Vec<u8>) -> CacheData {
        CacheData(bytes)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

/// Compiles kernels as they are first asked for. They all share one layout.
#[derive(Clone)]
pub(crate) struct Pipelines {
    device: Arc<Device>,
    /// Written out, because reflection misses a buffer that only `coopMatLoad` reads.
    pub layout: Arc<PipelineLayout>,
    cache: Option<Arc<PipelineCache>>,
    pub flags: vk::PipelineCreateFlags,
    modules: HashMap<String, EntryPoint>,
    compiled: HashMap<Kernel, Arc<ComputePipeline>>,
}

/// Anything short of a lost device or a lack of memory is the kernel's fault, and another kernel may do.
fn refusal(module: &str) -> impl Fn(VulkanError) -> Fault {
    move |error| match error {
        VulkanError::OutOfDeviceMemory | VulkanError::OutOfHostMemory => {
            Fault::OutOfMemory("compiling a kernel".into())
        }
        VulkanError::DeviceLost => Fault::Device("the device was lost while compiling a kernel".into()),
        cause => Fault::Compile(format!("{module} ({cause:?})")),
    }
}

impl Pipelines {
    pub fn new(device: &Arc<Device>, cached: &CacheData) -> Result<Pipelines, Fault> {
        let info = PipelineCacheCreateInfo { initial_data: cached.0.clone(), ..Default::default() };
        // SAFETY: a `CacheData` is empty or from a driver, and drivers pass over data whose header names another.
        let cache = unsafe { PipelineCache::new(device.inner.clone(), info) }.ok();
        let binding = DescriptorSetLayoutBinding {
            stages: ShaderStages::COMPUTE,
            ..DescriptorSetLayoutBinding::descriptor_type(DescriptorType::StorageBuffer)
        };
        let bindings = (0..BINDINGS as u32).map(|index| (index, binding.clone())).collect();
        let info = DescriptorSetLayoutCreateInfo { bindings, ..Default::default() };
        let info = PipelineLayoutCreateInfo {
            set_layouts: vec![DescriptorSetLayout::new(device.inner.clone(), info).doing("starting")?],
            push_constant_ranges: vec![PushConstantRange {
                stages: ShaderStages::COMPUTE,
                offset: 0,
                size: PUSH_BYTES as u32,
            }],
            ..Default::default()
        };
        let layout = PipelineLayout::new(device.inner.clone(), info).doing("starting")?;
        let (flags, modules, compiled) = Default::default();
        Ok(Pipelines { device: device.clone(), layout, cache, flags, modules, compiled })
    }

    pub fn get(&mut self, kernel: &Kernel) -> Result<Arc<ComputePipeline>, Fault> {
        if let Some(pipeline) = self.compiled.get(kernel) {
            return Ok(pipeline.clone());
        }
        let entry_point = self.entry_point(&kernel.module)?;
        let pipeline = self.compile(kernel, entry_point)?;
        self.compiled.insert(kernel.clone(), pipeline.clone());
        Ok(pipeline)
    }

    /// Passes over those that fail. Vulkan lets threads share a pipeline cache.
    pub fn compile_all(&mut self, kernels: &BTreeSet<Kernel>) {
        let mut new = Vec::from_iter(kernels.iter().filter(|kernel| !self.compiled.contains_key(kernel)));
        new.retain(|kernel| self.entry_point(&kernel.module).is_ok());
        let compile =
            |kernel: &Kernel| Some((kernel.clone(), self.compile(kernel, self.modules[&kernel.module].clone()).ok()?));
        let compiled: Vec<_> = new.into_par_iter().filter_map(compile).collect();
        self.compiled.extend(compiled);
    }

    pub fn cache_data(&self) -> CacheData {
        CacheData(self.cache.as_ref().and_then(|cache| cache.get_data().ok()).unwrap_or_default())
    }

    fn entry_point(&mut self, name: &str) -> Result<EntryPoint, Fault> {
        if let Some(entry_point) = self.modules.get(name) {
            return Ok(entry_point.clone());
        }
        let missing = || Fault::Internal(format!("there is no kernel {name}"));
        let mut code = Module::named(name).ok_or_else(missing)?.code();
        if matches!(&self.device.card.rehearsal, Some(Rehearsal::WrongKernels(start)) if name.starts_with(start)) {
            edit_instructions(&mut code, subtract_instead_of_adding);
        }
        // The matrix-vector kernels take longer to compile with rolled loops.
        if !self.device.card.unrolls && !name.starts_with("matvec") {
            edit_instructions(&mut code, keep_loop_rolled);
        }
        // SAFETY: the code is valid SPIR-V from the build, and needs no feature that the device was opened without.
        // The checked call refuses every subgroup operation under Vulkan 1.1.
        let module =
            unsafe { ShaderModule::new_unchecked(self.device.inner.clone(), ShaderModuleCreateInfo::new(&code)) };
        let entry_point = module.map_err(refusal(name))?.entry_point("main").ok_or_else(missing)?;
        Ok(self.modules.entry(name.into()).or_insert(entry_point).clone())
    }

    /// Through `ash`, because `vulkano` has no flags for full subgroups or for statistics.
    fn compile(&self, kernel: &Kernel, entry_point: EntryPoint) -> Result<Arc<ComputePipeline>, Fault> {
        tracing::trace!(%kernel, "compiling");
        let entry = |id: u32| vk::SpecializationMapEntry { constant_id: id, offset: 4 * id, size: 4 };
        let entries: Vec<_> = (0..kernel.constants.len() as u32).map(entry).collect();
        let values =
            vk::SpecializationInfo::default().map_entries(&entries).data(bytemuck::cast_slice(&kernel.constants));
        let stage = vk::PipelineShaderStageCreateInfo::default().stage(vk::ShaderStageFlags::COMPUTE);
        let mut stage = stage.module(entry_point.module().handle()).name(c"main").specialization_info(&values);
        if kernel.full_subgroups {
            stage = stage.flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS);
        }
        let info = vk::ComputePipelineCreateInfo::default().stage(stage).layout(self.layout.handle()).flags(self.flags);
        let cache = self.cache.as_ref().map(|cache| cache.handle()).unwrap_or_default();
        // SAFETY: every module fits the layout, and kernels ask for full subgroups only where the device has them.
        let made = unsafe { self.device.raw.create_compute_pipelines(cache, &[info], None) };
        let handle = made.map_err(|(_, result)| refusal(&kernel.module)(result.into()))?[0];
        let stage = PipelineShaderStageCreateInfo::new(entry_point);
        let info = ComputePipelineCreateInfo::stage_layout(stage, self.layout.clone());
        // SAFETY: the handle is new, and was made on this device from this module and layout.
        Ok(unsafe { ComputePipeline::from_handle(self.device.inner.clone(), handle, info) })
    }
}

/// Calls `edit` with each instruction's opcode and words.
fn edit_instructions(code: &mut [u32], edit: impl Fn(u32, &mut [u32])) {
    const HEADER_WORDS: usize = 5;
    let mut rest = &mut code[HEADER_WORDS..];
    while let Some(words) = rest.first().copied().and_then(|first| rest.split_off_mut(..(first >> 16) as usize)) {
        edit(words[0] & 0xffff, words);
    }
}

/// Spoils a module's floats, and leaves its addresses alone.
fn subtract_instead_of_adding(opcode: u32, words: &mut [u32]) {
    const OP_F_ADD: u32 = 129;
    const OP_F_SUB: u32 = 131;
    if opcode == OP_F_ADD {
        words[0] += OP_F_SUB - OP_F_ADD;
    }
}

/// Turns the hint to unroll a loop into the hint not to.
fn keep_loop_rolled(opcode: u32, words: &mut [u32]) {
    const OP_LOOP_MERGE: u32 = 246;
    const UNROLL: u32 = 1;
    const DONT_UNROLL: u32 = 2;
    if let (OP_LOOP_MERGE, [_, _, _, control @ UNROLL]) = (opcode, words) {
        *control = DONT_UNROLL;
    }
}
