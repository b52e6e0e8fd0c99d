//! What a driver makes of a kernel. Nothing is run, so this also works for a card that the driver only pretends to have.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::Arc;

use ash::vk;
use vkinfer_model::Fault;
use vulkano::VulkanObject;

use crate::Card;
use crate::device::{Device, Doing};
use crate::kernels::Kernel;
use crate::pipelines::Pipelines;

/// Far more statistics, or forms of one kernel, than any driver gives.
const MAX_ENTRIES: usize = 256;

pub struct Compiler {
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
        let (device, queue) = Device::open(card, true)?;
        // Dropping a queue waits on it, which crashes a driver that only pretends to have the card.
        std::mem::forget(queue);
        let mut pipelines = Pipelines::new(&device, &Default::default())?;
        pipelines.flags = vk::PipelineCreateFlags::CAPTURE_STATISTICS_KHR;
        if assembly {
            pipelines.flags |= vk::PipelineCreateFlags::CAPTURE_INTERNAL_REPRESENTATIONS_KHR;
        }
        Ok(Compiler { pipelines, device })
    }

    pub fn compile(&mut self, kernel: &Kernel) -> Result<Compiled, Fault> {
        let executable = vk::PipelineExecutableInfoKHR::default().pipeline(self.pipelines.get(kernel)?.handle());
        let (device, list) = (self.device.raw.handle(), self.functions().get_pipeline_executable_statistics_khr);
        let (mut count, mut rows) =
            (MAX_ENTRIES as u32, vec![vk::PipelineExecutableStatisticKHR::default(); MAX_ENTRIES]);
        // SAFETY: the pipeline is this device's, and was made with its statistics. `rows` has `count` entries.
        unsafe { list(device, &executable, &mut count, rows.as_mut_ptr()) }.result().doing("reading statistics")?;
        rows.truncate(count as usize);
        let counts = rows.iter().filter(|row| row.format == vk::PipelineExecutableStatisticFormatKHR::UINT64);
        let name = |row: &vk::PipelineExecutableStatisticKHR| {
            row.name_as_c_str().unwrap_or_default().to_string_lossy().into_owned()
        };
        // SAFETY: the format says which field of the union is set.
        let statistics = counts.map(|row| (name(row), unsafe { row.value.u64 })).collect();
        let kept = self.pipelines.flags.contains(vk::PipelineCreateFlags::CAPTURE_INTERNAL_REPRESENTATIONS_KHR);
        Ok(Compiled { statistics, assembly: if kept { self.assembly(&executable)? } else { String::new() } })
    }

    fn functions(&self) -> &ash::khr::pipeline_executable_properties::DeviceFn {
        &self.device.inner.fns().khr_pipeline_executable_properties
    }

    /// The last of the compiler's forms.
    fn assembly(&self, executable: &vk::PipelineExecutableInfoKHR) -> Result<String, Fault> {
        let (device, read) =
            (self.device.raw.handle(), self.functions().get_pipeline_executable_internal_representations_khr);
        let (mut count, mut forms) = (MAX_ENTRIES as u32, vec![Default::default(); MAX_ENTRIES]);
        // SAFETY: the pipeline was made with its forms, and `forms` has `count` entries. With no data, this gives sizes.
        unsafe { read(device, executable, &mut count, forms.as_mut_ptr()) }.result().doing("reading machine code")?;
        let Some(last) = forms[..count as usize].last_mut() else { return Ok(String::new()) };
        let mut text = vec![0u8; last.data_size + 1];
        last.p_data = text.as_mut_ptr().cast();
        // SAFETY: as above, and the only entry with data has the room that it states.
        unsafe { read(device, executable, &mut count, forms.as_mut_ptr()) }.result().doing("reading machine code")?;
        Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned())
    }
}
