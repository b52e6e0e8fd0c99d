use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use ash::vk;
use rayon::prelude::*;
use vkinfer_model::Fault;

use crate::card::BINDINGS;
use crate::device::{Device, fault};
use crate::kernels::Kernel;

/// Vulkan guarantees this many.
const PUSH_BYTES: u32 = 128;

/// Compiles kernels as they are first asked for. They all share one layout.
pub(crate) struct Pipelines {
    device: Arc<Device>,
    pub set_layout: vk::DescriptorSetLayout,
    pub layout: vk::PipelineLayout,
    cache: vk::PipelineCache,
    pub flags: vk::PipelineCreateFlags,
    compiled: HashMap<Kernel, vk::Pipeline>,
}

impl Pipelines {
    /// `cached` is empty, or exactly what [`Pipelines::cache_bytes`] gave under this driver.
    pub fn new(device: &Arc<Device>, cached: &[u8]) -> Result<Pipelines, Fault> {
        let (set_layout, layout, cache, flags) = Default::default();
        let mut pipelines =
            Pipelines { device: device.clone(), set_layout, layout, cache, flags, compiled: HashMap::new() };
        // SAFETY: the caller's contract. Should the driver refuse the data, kernels are compiled without a cache.
        pipelines.cache = unsafe {
            device.raw.create_pipeline_cache(&vk::PipelineCacheCreateInfo::default().initial_data(cached), None)
        }
        .unwrap_or_default();
        let bindings: [_; BINDINGS] = std::array::from_fn(|binding| {
            (vk::DescriptorSetLayoutBinding::default().binding(binding as u32).descriptor_count(1))
                .descriptor_type(vk::DescriptorType::STORAGE_BUFFER)
                .stage_flags(vk::ShaderStageFlags::COMPUTE)
        });
        let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
        // SAFETY: the card binds this many buffers.
        pipelines.set_layout =
            unsafe { device.raw.create_descriptor_set_layout(&info, None) }.map_err(fault("starting"))?;
        let sets = [pipelines.set_layout];
        let push = [vk::PushConstantRange::default().stage_flags(vk::ShaderStageFlags::COMPUTE).size(PUSH_BYTES)];
        let info = vk::PipelineLayoutCreateInfo::default().set_layouts(&sets).push_constant_ranges(&push);
        // SAFETY: the set layout is alive.
        pipelines.layout = unsafe { device.raw.create_pipeline_layout(&info, None) }.map_err(fault("starting"))?;
        Ok(pipelines)
    }

    pub fn get(&mut self, kernel: &Kernel) -> Result<vk::Pipeline, Fault> {
        if let Some(&pipeline) = self.compiled.get(kernel) {
            return Ok(pipeline);
        }
        let pipeline = self.compile(kernel)?;
        self.compiled.insert(kernel.clone(), pipeline);
        Ok(pipeline)
    }

    /// Passes over those that fail. Vulkan lets threads share a pipeline cache.
    pub fn compile_all(&mut self, kernels: &BTreeSet<Kernel>) {
        let new = kernels.par_iter().filter(|kernel| !self.compiled.contains_key(kernel));
        let compiled: Vec<_> = new.filter_map(|kernel| Some((kernel.clone(), self.compile(kernel).ok()?))).collect();
        self.compiled.extend(compiled);
    }

    pub fn cache_bytes(&self) -> Vec<u8> {
        if self.cache == vk::PipelineCache::null() {
            return Vec::new();
        }
        // SAFETY: the cache is this device's.
        unsafe { self.device.raw.get_pipeline_cache_data(self.cache) }.unwrap_or_default()
    }

    fn compile(&self, Kernel { module, constants, full_subgroups }: &Kernel) -> Result<vk::Pipeline, Fault> {
        let mut code =
            vkinfer_shaders::spirv(module).ok_or_else(|| Fault::Device(format!("there is no kernel {module}")))?;
        if self.device.card.broken.as_ref().is_some_and(|broken| module.starts_with(broken)) {
            subtract_instead_of_adding(&mut code);
        }
        let raw = &self.device.raw;
        let failed = |result| match result {
            vk::Result::ERROR_DEVICE_LOST
            | vk::Result::ERROR_OUT_OF_DEVICE_MEMORY
            | vk::Result::ERROR_OUT_OF_HOST_MEMORY => fault("compiling a kernel")(result),
            _ => Fault::Compile(format!("{module} ({result:?})")),
        };
        // SAFETY: the code is SPIR-V from the build, and needs no feature that the device was opened without.
        let module = unsafe { raw.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None) };
        let module = module.map_err(failed)?;
        let entry = |id: u32| vk::SpecializationMapEntry { constant_id: id, offset: 4 * id, size: 4 };
        let entries: Vec<_> = (0..constants.len() as u32).map(entry).collect();
        let values = vk::SpecializationInfo::default().map_entries(&entries).data(bytemuck::cast_slice(constants));
        let stage = vk::PipelineShaderStageCreateInfo::default().stage(vk::ShaderStageFlags::COMPUTE);
        let mut stage = stage.module(module).name(c"main").specialization_info(&values);
        if *full_subgroups {
            stage = stage.flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS);
        }
        let info = vk::ComputePipelineCreateInfo::default().stage(stage).layout(self.layout).flags(self.flags);
        // SAFETY: the module matches the layout, and a pipeline does not need its module once it is made.
        let made = unsafe {
            let made = raw.create_compute_pipelines(self.cache, &[info], None);
            raw.destroy_shader_module(module, None);
            made
        };
        made.map(|pipelines| pipelines[0]).map_err(|(_, result)| failed(result))
    }
}

/// Spoils a module's floats, and leaves its addresses alone.
fn subtract_instead_of_adding(code: &mut [u32]) {
    const HEADER_WORDS: usize = 5;
    const OP_F_ADD: u32 = 129;
    const OP_F_SUB: u32 = 131;
    let mut at = HEADER_WORDS;
    while let Some(word) = code.get_mut(at) {
        if *word & 0xffff == OP_F_ADD {
            *word += OP_F_SUB - OP_F_ADD;
        }
        at += (*word >> 16) as usize;
    }
}

impl Drop for Pipelines {
    fn drop(&mut self) {
        // SAFETY: submitted work is always waited for before its pipelines are dropped. Null handles are ignored.
        self.device.release(|raw| unsafe {
            self.compiled.values().for_each(|&pipeline| raw.destroy_pipeline(pipeline, None));
            raw.destroy_pipeline_cache(self.cache, None);
            raw.destroy_pipeline_layout(self.layout, None);
            raw.destroy_descriptor_set_layout(self.set_layout, None);
        });
    }
}
