//! From a builder's settings to the devices that the planner is given.

use vkinfer_model::Model;
use vkinfer_model::program::Target;
use vkinfer_plan::saved::SavedPlan;
use vkinfer_plan::{Device, DeviceKind, Grouping, Objective, Placement, Rated, rig_file};
use vkinfer_vulkan::CardKind;

use super::{Machine, Situation, host, speeds};
use crate::backend::Backend;
use crate::kernels::TunedCard;
use crate::support::read_text_file;
use crate::{EngineBuilder, Error, ErrorKind, Kernels, ModelFile, Result, SplitMode, ranks};

const MAX_THREADS: usize = 1024;
const MAX_NAMED_DEVICES: usize = 256;
/// A smaller model runs too quickly to repay the time that tuning takes.
const MIN_TUNED_BYTES: u64 = 8 << 20;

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

impl Machine {
    /// With stand-in speeds.
    pub(super) fn device(&self, index: usize) -> Device {
        let (info, card) = (&self.infos[index], self.cards.get(index));
        let kind = match card.map(|card| card.kind) {
            None => DeviceKind::Host,
            Some(CardKind::Integrated) => DeviceKind::Integrated,
            Some(CardKind::Discrete | CardKind::Software) => DeviceKind::Card,
        };
        let memory = info.memory_bytes.unwrap_or(0);
        let in_use = memory.saturating_sub(info.free_bytes.unwrap_or(memory));
        Device {
            id: info.id.clone(),
            name: info.name.clone(),
            pci_address: info.pci_address.clone(),
            driver: info.driver.clone(),
            kind,
            rank: 0,
            pool: None,
            memory,
            reserve: in_use + Device::default_reserve(kind, info.display),
            target: card.map_or(Target::Host, |card| card.target()),
            speeds: Rated { bandwidth_gbs: 100.0, tflops: 1.0, int8_tops: None, link_gbs: 0.01 }.derate(kind),
        }
    }

    pub(super) fn backend(&self, index: usize, kernels: Kernels, threads: usize) -> Result<Backend> {
        let Some(card) = self.cards.get(index) else { return Ok(Backend::Cpu { threads }) };
        let untimed = TunedCard::untimed(card, kernels);
        let untimed =
            untimed.map_err(|reason| Error::new(ErrorKind::Device, format!("vk{index} ({}): {reason}", card.name)))?;
        Ok(Backend::Vulkan(Box::new(untimed)))
    }

    /// The cards that Vulkan sees, then the processor, with each one's index among the infos.
    pub(super) fn present(&self) -> (Vec<Device>, Vec<usize>) {
        let indices: Vec<_> = (0..self.cards.len()).chain([self.host_index()]).collect();
        let mut devices: Vec<_> = indices.iter().map(|&index| self.device(index)).collect();
        Device::share_host_memory(&mut devices);
        (devices, indices)
    }

    /// What to say when the default devices are the processor alone, or leave out a card that needs a fix.
    fn default_notes(&self) -> Vec<String> {
        let hidden = self.infos.iter().filter(|info| info.kind == "hidden");
        let mut notes: Vec<_> = hidden
            .filter_map(|info| Some(format!("{} at {} is not used: {}", info.name, info.id, info.reason.as_ref()?)))
            .collect();
        if !self.infos[..self.cards.len()].iter().any(|info| info.used) {
            let cause = self
                .vulkan_problem
                .as_deref()
                .unwrap_or("Vulkan offers no GPU that is used by default; `vkinfer devices` says why");
            notes.push(format!("running on the CPU: {cause}"));
        }
        notes
    }
}

impl EngineBuilder {
    /// With `predicting`, speeds are measured even where they decide nothing.
    pub(crate) fn situation(&self, model: &Model, predicting: bool) -> Result<Situation> {
        let draft = self.draft_model().map(|name| ModelFile::open(name, &*self.reporter.0)?.model()).transpose()?;
        let leader = ranks::leader().filter(|_| self.rig.is_none());
        if leader.is_some() && self.saved_plan.is_some() {
            return Err(Error::invalid("a saved plan is for one machine; under mpirun give --split instead"));
        }
        let mut situation =
            self.own_situation(model, predicting || leader.is_some() || draft.is_some() && self.devices.len() != 1)?;
        if let Some(leader) = leader {
            leader.gather(&ModelFile::with_weights(&self.model, &*self.reporter.0)?, &mut situation)?;
        }
        situation.draft = draft.map(Into::into);
        Ok(situation)
    }

    /// With the devices of this machine alone, or of the rig file.
    pub(crate) fn own_situation(&self, model: &Model, predicting: bool) -> Result<Situation> {
        let mut request = self.request()?;
        let saved = self.saved_plan.as_ref().map(|path| {
            let saved = SavedPlan::parse(&read_text_file(path)?).map_err(|error| Error::bad_file(path, error))?;
            request.placement = Placement::Saved(saved.layouts(model).map_err(|error| Error::bad_file(path, error))?);
            Ok::<_, Error>(saved)
        });
        let saved = saved.transpose()?;
        if let Some(path) = &self.rig {
            let present = rig_file::parse(&read_text_file(path)?).map_err(|error| Error::bad_file(path, error))?;
            let chosen = self.choose(&present, (0..present.len()).collect(), saved.as_ref(), None, model)?;
            return Ok(Situation::described(self.offer(&present, &chosen)?, request));
        }

        let only_cpu = !self.devices.is_empty() && self.devices.iter().all(|name| is_cpu(name));
        let machine = if only_cpu { Machine::processor_only() } else { Machine::detect() };
        let (present, indices) = machine.present();
        let defaults = (0..present.len()).filter(|&at| machine.infos[indices[at]].used).collect();
        let chosen = self.choose(&present, defaults, saved.as_ref(), Some(&machine), model)?;
        let mut devices = self.offer(&present, &chosen)?;
        let hosts = devices.iter().filter(|device| device.is_host()).count();
        // Stages that run at the same time share the cores. For one answer the planner takes only one of them.
        let for_one_answer =
            matches!(request.objective, Objective::Latency | Objective::Context) && request.replicas.is_none();
        let is_group = request.grouping == Grouping::Always;
        let sharing =
            if matches!(request.placement, Placement::Auto) && for_one_answer && !is_group { 1 } else { hosts.max(1) };
        let threads = self.threads.unwrap_or((host::default_threads() / sharing).max(1));
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::invalid(format!(
                "the number of threads is {threads}, and must be from 1 to {MAX_THREADS}"
            )));
        }
        let mut backends =
            chosen.iter().map(|&at| machine.backend(indices[at], self.kernels, threads)).collect::<Result<Vec<_>>>()?;

        // Under a given split, speeds decide only the chunk and streaming, which matter on real cards.
        let has_real_card =
            chosen.iter().any(|&at| !present[at].is_host() && machine.infos[indices[at]].kind != "software");
        let speeds_decide = match &request.placement {
            Placement::Saved(replicas) => replicas.len() > 1,
            Placement::Layers(_) | Placement::Cards { shares: Some(_), .. } => devices.len() > 1 && has_real_card,
            Placement::Auto | Placement::Cards { .. } => devices.len() > 1,
        };
        let has_speeds = predicting || speeds_decide;
        let by_default = self.devices.is_empty() && saved.is_none();
        let mut notes = if by_default { machine.default_notes() } else { Vec::new() };
        if hosts == devices.len() && !by_default && self.gpu_layers.is_some_and(|layers| layers > 0) {
            notes.push("--n-gpu-layers does nothing, because no card is named".into());
        }
        // A card that is named twice, and whatever computes on the processor, gain nothing by working at once.
        let silicon = |at: usize| (!["software", "cpu"].contains(&machine.infos[indices[at]].kind)).then_some(at);
        let rivals = |at: usize| chosen.iter().filter(move |&&other| silicon(other) == silicon(at));
        if !is_group && chosen.iter().any(|&at| rivals(at).filter(|&&other| !present[other].is_host()).count() > 1) {
            request.grouping = Grouping::Never;
        }
        let formats: Vec<_> = model.linears().map(|linear| linear.format()).collect();
        let is_worth_tuning = model.weight_bytes() >= MIN_TUNED_BYTES;
        for ((device, backend), &at) in devices.iter_mut().zip(&mut backends).zip(&chosen) {
            let mut measure = || {
                if let (Backend::Vulkan(card), true) = (&mut *backend, is_worth_tuning) {
                    card.tune(device.budget(), &self.reporter, false).map_err(|fault| Error::fault(device, &fault))?;
                }
                // A group's stages on the processor share its bandwidth, so they are measured as one.
                let together = (is_group && device.is_host()).then_some(Backend::Cpu { threads: threads * hosts });
                // Measured without its cap, which would cut the tests short.
                has_speeds
                    .then(|| {
                        speeds::of(&present[at], together.as_ref().unwrap_or(backend), &formats, &self.reporter, false)
                    })
                    .transpose()
            };
            match measure() {
                Ok(None) => {}
                Ok(Some(speeds)) => {
                    device.speeds = speeds;
                    device.speeds.slow_down(if is_group { rivals(at).count() as f64 } else { 1.0 });
                }
                Err(error) if by_default && !device.is_host() => {
                    notes.push(format!("leaving out {error}"));
                    device.reserve = device.memory;
                }
                Err(error) => return Err(error),
            }
        }
        let pageable = (self.vram.len()..devices.len()).filter(|&at| devices[at].is_host()).collect();
        let in_use = |(place, &at): (usize, &usize)| {
            let info = &machine.infos[indices[at]];
            info.memory_bytes
                .zip(info.free_bytes)
                .filter(|_| place >= self.vram.len())
                .map_or(0, |(all, free)| all.saturating_sub(free))
        };
        let in_use = chosen.iter().enumerate().map(in_use).collect();
        Ok(Situation { devices, backends, request, draft: None, has_speeds, pageable, in_use, notes })
    }

    /// Indices into `present`, whose last entry is the host.
    fn choose(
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
    fn offer(&self, present: &[Device], chosen: &[usize]) -> Result<Vec<Device>> {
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
        Ok(devices)
    }
}
