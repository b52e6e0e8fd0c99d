//! What a driver makes of a kernel. Nothing is run, so this also works for a card that the driver only pretends to have.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::Arc;

use ash::{khr, vk};
use vkinfer_model::Fault;

use crate::Card;
use crate::device::{Device, fault};
use crate::kernels::Kernel;
use crate::pipelines::Pipelines;

pub struct Compiler {
    functions: khr::pipeline_executable_properties::Device,
    pipelines: Pipelines,
    device: Arc<Device>,
}

pub struct Compiled {
    /// By the driver's names.
    pub statistics: BTreeMap<String, u64>,
    /// Empty unless asked for.
    pub assembly: String,
}

impl Compiler {
    pub fn new(card: &Card, assembly: bool) -> Result<Compiler, Fault> {
        let device = Device::open(card, true)?;
        let mut pipelines = Pipelines::new(&device, &[])?;
        pipelines.flags = vk::PipelineCreateFlags::CAPTURE_STATISTICS_KHR;
        if assembly {
            pipelines.flags |= vk::PipelineCreateFlags::CAPTURE_INTERNAL_REPRESENTATIONS_KHR;
        }
        let functions = khr::pipeline_executable_properties::Device::new(&card.instance.raw, &device.raw);
        Ok(Compiler { functions, pipelines, device })
    }

    pub fn compile(&mut self, kernel: &Kernel) -> Result<Compiled, Fault> {
        let executable = vk::PipelineExecutableInfoKHR::default().pipeline(self.pipelines.get(kernel)?);
        // SAFETY: the pipeline is this device's, and was made with its statistics.
        let rows = unsafe { self.functions.get_pipeline_executable_statistics(&executable) };
        let rows = rows.map_err(fault("reading statistics"))?;
        let counts = rows.iter().filter(|row| row.format == vk::PipelineExecutableStatisticFormatKHR::UINT64);
        let name = |row: &vk::PipelineExecutableStatisticKHR| {
            row.name_as_c_str().unwrap_or_default().to_string_lossy().into_owned()
        };
        // SAFETY: the format says which field of the union is set.
        let statistics = counts.map(|row| (name(row), unsafe { row.value.u64 })).collect();
        let kept = self.pipelines.flags.contains(vk::PipelineCreateFlags::CAPTURE_INTERNAL_REPRESENTATIONS_KHR);
        Ok(Compiled { statistics, assembly: if kept { self.assembly(&executable)? } else { String::new() } })
    }

    /// The last of the compiler's forms.
    fn assembly(&self, executable: &vk::PipelineExecutableInfoKHR) -> Result<String, Fault> {
        let failed = fault("reading machine code");
        // SAFETY: the pipeline was made with its forms. With no room for them, this gives their sizes.
        let mut forms =
            unsafe { self.functions.get_pipeline_executable_internal_representations(executable) }.map_err(&failed)?;
        let (mut count, Some(last)) = (forms.len() as u32, forms.last_mut()) else { return Ok(String::new()) };
        let mut text = vec![0u8; last.data_size + 1];
        last.p_data = text.as_mut_ptr().cast();
        let read = self.functions.fp().get_pipeline_executable_internal_representations_khr;
        // SAFETY: `forms` has `count` entries, and the only one with data has the room that it states.
        unsafe { read(self.device.raw.handle(), executable, &mut count, forms.as_mut_ptr()) }
            .result()
            .map_err(failed)?;
        Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned())
    }
}
