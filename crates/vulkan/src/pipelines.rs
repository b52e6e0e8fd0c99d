use std::collections::HashMap;
use std::sync::Arc;

use ash::vk;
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
    compiled: HashMap<Kernel, vk::Pipeline>,
}

impl Pipelines {
    pub fn new(device: &Arc<Device>) -> Result<Pipelines, Fault> {
        let (set_layout, layout) = Default::default();
        let mut pipelines = Pipelines { device: device.clone(), set_layout, layout, compiled: HashMap::new() };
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

    fn compile(&self, Kernel { module, constants }: &Kernel) -> Result<vk::Pipeline, Fault> {
        let code =
            vkinfer_shaders::spirv(module).ok_or_else(|| Fault::Device(format!("there is no kernel {module}")))?;
        let (raw, failed) = (&self.device.raw, fault("compiling a kernel"));
        // SAFETY: the code is SPIR-V from the build, and needs no feature that the device was opened without.
        let module = unsafe { raw.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None) };
        let module = module.map_err(&failed)?;
        let entry = |id: u32| vk::SpecializationMapEntry { constant_id: id, offset: 4 * id, size: 4 };
        let entries: Vec<_> = (0..constants.len() as u32).map(entry).collect();
        let values = vk::SpecializationInfo::default().map_entries(&entries).data(bytemuck::cast_slice(constants));
        let stage = vk::PipelineShaderStageCreateInfo::default().stage(vk::ShaderStageFlags::COMPUTE);
        let stage = stage.module(module).name(c"main").specialization_info(&values);
        let info = vk::ComputePipelineCreateInfo::default().stage(stage).layout(self.layout);
        // SAFETY: the module matches the layout, and a pipeline does not need its module once it is made.
        let made = unsafe {
            let made = raw.create_compute_pipelines(vk::PipelineCache::null(), &[info], None);
            raw.destroy_shader_module(module, None);
            made
        };
        made.map(|pipelines| pipelines[0]).map_err(|(_, result)| failed(result))
    }
}

impl Drop for Pipelines {
    fn drop(&mut self) {
        // SAFETY: submitted work is always waited for before its pipelines are dropped. Null handles are ignored.
        self.device.release(|raw| unsafe {
            self.compiled.values().for_each(|&pipeline| raw.destroy_pipeline(pipeline, None));
            raw.destroy_pipeline_layout(self.layout, None);
            raw.destroy_descriptor_set_layout(self.set_layout, None);
        });
    }
}
