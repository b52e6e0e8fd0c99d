//! From the user's settings to the [`Situation`] that the planner is given.

use vkinfer_common::{Error, MakeError, Result};
use vkinfer_gguf::Format;
use vkinfer_model::Model;
use vkinfer_plan::rig_file::Rig;
use vkinfer_plan::saved::SavedPlan;
use vkinfer_plan::{Device, Grouping, Objective, Placement, Request, rig_file};

use super::settings::gpu_layers;
use super::{DeviceSettings, OtherMachine, Situation};
use crate::backend::Backend;
use crate::cores::default_threads;
use crate::kernels::Effort;
use crate::machine::{Machine, is_cpu};
use crate::{DeviceInfo, DeviceKind, speeds};
use vkinfer_common::files::read_text_file;

const MAX_THREADS: usize = 1024;
/// A smaller model runs too quickly to repay the time that tuning takes.
const MIN_TUNED_BYTES: u64 = 8 << 20;

/// One opening of one of this machine's devices.
struct Opening<'a> {
    /// Among the machine's infos.
    index: usize,
    info: &'a DeviceInfo,
    /// Without the cap, which would cut measurements short.
    whole: &'a Device,
}

impl Opening<'_> {
    fn is_real_card(&self) -> bool {
        ![DeviceKind::Software, DeviceKind::Cpu].contains(&self.info.kind)
    }

    /// Itself among them. A card that is named twice, and whatever computes on the CPU, gain nothing by working
    /// at once.
    fn rivals<'a>(&self, openings: &'a [Opening]) -> impl Iterator<Item = &'a Opening<'a>> {
        let silicon = |opening: &Opening| opening.is_real_card().then_some(opening.index);
        let this_silicon = silicon(self);
        openings.iter().filter(move |other| silicon(other) == this_silicon)
    }

    fn bytes_in_use(&self) -> u64 {
        self.info.memory_bytes.zip(self.info.free_bytes).map_or(0, |(all, free)| all.saturating_sub(free))
    }
}

/// Under a given split, speeds decide only the chunk and streaming, which matter on real cards.
fn speeds_decide(placement: &Placement, openings: &[Opening]) -> bool {
    match placement {
        Placement::Saved(replicas) => replicas.len() > 1,
        Placement::Layers(_) | Placement::Cards { shares: Some(_), .. } => {
            openings.len() > 1 && openings.iter().any(Opening::is_real_card)
        }
        Placement::Auto | Placement::Cards { .. } => openings.len() > 1,
    }
}

impl DeviceSettings {
    /// With the devices of this machine, or of the rig file. With `predicting`, speeds are measured even where they
    /// decide nothing.
    pub fn situation(&self, model: &Model, mut request: Request, predicting: bool) -> Result<Situation> {
        let mut saved = None;
        if let Some(path) = &self.saved_plan {
            let bad = |error| Error::bad_file(path, error);
            let plan = saved.insert(SavedPlan::parse(&read_text_file(path)?).map_err(bad)?);
            request.placement = Placement::Saved(plan.layouts(model).map_err(bad)?);
        }
        let Rig { devices: present, notes } = match &self.rig {
            None => return self.here(model, request, saved.as_ref(), predicting),
            Some(OtherMachine::File(path)) => {
                rig_file::read(&read_text_file(path)?).map_err(|error| Error::bad_file(path, error))?
            }
            Some(OtherMachine::Cards(list)) => rig_file::of_cards(list).map_err(Error::plan)?,
        };
        let chosen = self.choose(&present, (0..present.len()).collect(), saved.as_ref(), None, (model, &request))?;
        Ok(Situation { notes, ..Situation::described(self.offer(&present, &chosen)?, request) })
    }

    fn here(&self, model: &Model, request: Request, saved: Option<&SavedPlan>, predicting: bool) -> Result<Situation> {
        let only_cpu = !self.names.is_empty() && self.names.iter().all(|name| is_cpu(name));
        let machine = if only_cpu { Machine::cpu_only() } else { Machine::detect() };
        let (present, indices) = machine.present();
        let defaults = (0..present.len()).filter(|&at| machine.infos[indices[at]].used).collect();
        let chosen = self.choose(&present, defaults, saved, Some(&machine), (model, &request))?;
        let opening =
            |&at: &usize| Opening { index: indices[at], info: &machine.infos[indices[at]], whole: &present[at] };
        let (openings, devices) = (Vec::from_iter(chosen.iter().map(opening)), self.offer(&present, &chosen)?);
        let hosts = devices.iter().filter(|device| device.is_host()).count();
        let (threads, capped) = (self.threads_for_each(hosts, &request)?, self.vram.len());
        let backend = |opening: &Opening| machine.backend(opening.index, self.kernels, threads);
        let in_use = |(place, opening): (usize, &Opening)| if place < capped { 0 } else { opening.bytes_in_use() };
        let by_default = self.names.is_empty() && saved.is_none();
        let mut situation = Situation {
            backends: openings.iter().map(backend).collect::<Result<_>>()?,
            draft: None,
            projector: None,
            tower: None,
            peer_groups: Vec::new(),
            has_speeds: predicting || speeds_decide(&request.placement, &openings),
            pageable: (capped..devices.len()).filter(|&at| devices[at].is_host()).collect(),
            in_use: openings.iter().enumerate().map(in_use).collect(),
            notes: if by_default { machine.default_notes() } else { Vec::new() },
            devices,
            request,
        };
        if hosts == openings.len() && !by_default && gpu_layers(&situation.request).is_some_and(|layers| layers > 0) {
            situation.notes.push("--n-gpu-layers does nothing, because no card is named".into());
        }
        let has_rival_cards =
            |opening: &Opening| opening.rivals(&openings).filter(|other| !other.whole.is_host()).count() > 1;
        if situation.request.grouping != Grouping::Always && openings.iter().any(has_rival_cards) {
            situation.request.grouping = Grouping::Never;
        }
        for place in 0..openings.len() {
            match self.calibrate(&mut situation, &openings, place, model) {
                Err(error) if by_default && !openings[place].whole.is_host() => {
                    situation.notes.push(format!("leaving out {error}"));
                    situation.devices[place].reserve = situation.devices[place].memory;
                }
                outcome => outcome?,
            }
        }
        Ok(situation)
    }

    /// Stages that run at the same time share the cores. For one answer the planner takes only one of them.
    fn threads_for_each(&self, hosts: usize, request: &Request) -> Result<usize> {
        let takes_one = matches!(request.placement, Placement::Auto)
            && matches!(request.objective, Objective::Latency | Objective::Context)
            && request.replicas.is_none()
            && request.grouping != Grouping::Always;
        let sharing = if takes_one { 1 } else { hosts.max(1) };
        match self.threads.unwrap_or((default_threads() / sharing).max(1)) {
            threads @ 1..=MAX_THREADS => Ok(threads),
            threads => {
                Err(Error::invalid(format!("the number of threads is {threads}, and must be from 1 to {MAX_THREADS}")))
            }
        }
    }

    /// Tunes one device's kernels, and replaces its stand-in speeds if the situation needs real ones.
    fn calibrate(&self, situation: &mut Situation, openings: &[Opening], place: usize, model: &Model) -> Result<()> {
        let (device, backend, opening) =
            (&mut situation.devices[place], &mut situation.backends[place], &openings[place]);
        if let Backend::Vulkan(card) = backend
            && model.weight_bytes() >= MIN_TUNED_BYTES
        {
            card.tune(model, situation.request.cache, device.budget(), Effort::Quick, &self.reporter)
                .map_err(|fault| Error::fault(device, &fault))?;
        }
        if !situation.has_speeds {
            return Ok(());
        }
        let is_group = situation.request.grouping == Grouping::Always;
        // A group's stages on the CPU share its bandwidth, so they are measured as one.
        let hosts = openings.iter().filter(|other| other.whole.is_host()).count();
        let together = match *backend {
            Backend::Cpu { threads } if is_group => Some(Backend::Cpu { threads: threads * hosts }),
            _ => None,
        };
        let formats: Vec<Format> = model.linears().map(|linear| linear.format()).collect();
        device.speeds =
            speeds::of(opening.whole, together.as_ref().unwrap_or(backend), &formats, &self.reporter, false)?;
        device.speeds.slow_down(if is_group { opening.rivals(openings).count() as f64 } else { 1.0 });
        Ok(())
    }
}
