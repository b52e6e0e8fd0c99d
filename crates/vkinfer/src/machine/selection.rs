//! Which devices a builder's settings name, and how much of each.

use vkinfer_model::Model;
use vkinfer_plan::Device;
use vkinfer_plan::saved::SavedPlan;

use super::Machine;
use crate::{EngineBuilder, Error, ErrorKind, Result, SplitMode};

const MAX_NAMED_DEVICES: usize = 256;

pub(crate) fn is_cpu(name: &str) -> bool {
    ["cpu", "none"].iter().any(|cpu| name.trim().eq_ignore_ascii_case(cpu))
}

/// Finds `vk1`, `Vulkan1`, `1`, a PCI address with or without its domain, `cpu`, or a rig file's name.
fn find(name: &str, devices: &[Device]) -> Option<usize> {
    let name = name.trim().to_lowercase();
    let number = name.strip_prefix("vulkan").or(name.strip_prefix("vk")).unwrap_or(&name).parse::<usize>().ok();
    let at_address = |device: &Device| {
        device.pci_address.as_ref().is_some_and(|address| *address == name || *address == format!("0000:{name}"))
    };
    let by_name = devices
        .iter()
        .position(|device| device.id.to_lowercase() == name || is_cpu(&name) && device.is_host() || at_address(device));
    by_name.or(number.filter(|&index| devices.get(index).is_some_and(|device| !device.is_host())))
}

/// Indices into `present`.
pub(super) fn find_all(names: &[String], present: &[Device], machine: Option<&Machine>) -> Result<Vec<usize>> {
    let missing = |name: &String| {
        let ids: Vec<_> = present.iter().map(|device| device.id.as_str()).collect();
        let hidden = machine
            .and_then(|machine| machine.infos.iter().find(|info| info.id.ends_with(name.as_str()))?.reason.as_deref());
        let cause =
            hidden.or(machine.and_then(Machine::vulkan_problem)).map_or(String::new(), |cause| format!(": {cause}"));
        Error::new(ErrorKind::Device, format!("there is no device {name:?}{cause}; the devices are {}", ids.join(", ")))
    };
    names.iter().map(|name| find(name, present).ok_or_else(|| missing(name))).collect()
}

impl EngineBuilder {
    /// Indices into `present`, whose last entry is the host.
    pub(super) fn choose(
        &self,
        present: &[Device],
        defaults: Vec<usize>,
        saved: Option<&SavedPlan>,
        machine: Option<&Machine>,
        model: &Model,
    ) -> Result<Vec<usize>> {
        if let Some((saved, path)) = saved.zip(self.saved_plan.as_ref()) {
            return saved
                .find_devices(present)
                .map_err(|error| Error::new(ErrorKind::Device, format!("{}: {error}", path.display())));
        }
        if self.devices.len() > MAX_NAMED_DEVICES {
            return Err(Error::invalid(format!("more than {MAX_NAMED_DEVICES} devices are named")));
        }
        let mut chosen = if self.devices.is_empty() { defaults } else { find_all(&self.devices, present, machine)? };
        let host = present.len() - 1;
        // The processor would set a group's pace.
        if self.split_mode == SplitMode::Tensor && self.devices.is_empty() && chosen.len() > 1 {
            chosen.retain(|&at| at != host);
        }
        let has_layers = self.gpu_layers.is_some_and(|layers| layers < model.layers.len());
        let has_experts = self.cpu_expert_layers.is_some_and(|layers| layers > 0 && model.has_experts());
        if (has_layers || has_experts) && !chosen.contains(&host) {
            chosen.push(host);
        }
        Ok(chosen)
    }

    /// The chosen devices, with their caps. One that is opened several times shares out its memory.
    pub(super) fn offer(&self, present: &[Device], chosen: &[usize]) -> Result<Vec<Device>> {
        if self.vram.len() > chosen.len() {
            return Err(Error::invalid(format!("--vram has {} sizes for {} devices", self.vram.len(), chosen.len())));
        }
        let device = |(place, &index): (usize, &usize)| {
            let (mut device, openings) =
                (present[index].clone(), chosen.iter().filter(|&&other| other == index).count());
            (device.memory, device.reserve) = match self.vram.get(place) {
                Some(&cap) => (cap, 0),
                None => (device.memory / openings as u64, device.reserve / openings as u64),
            };
            device
        };
        let mut devices: Vec<_> = chosen.iter().enumerate().map(device).collect();
        Device::number_repeats(&mut devices);
        if let Some(card) = devices[self.vram.len()..].iter().find(|own| !self.vram.is_empty() && !own.is_host()) {
            self.reporter.note(format!("--vram has no size for {}, which may use all its memory", card.id));
        }
        Ok(devices)
    }
}
