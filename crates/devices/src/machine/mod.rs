//! This machine's devices: what is there, what is used and why, and how fast each is.

mod devices;
mod host;
mod selection;
mod survey;
mod sysfs;

use std::path::Path;

pub use host::{binding_note, free_host_memory};
pub(crate) use selection::find_all;
pub use selection::is_cpu;
use vkinfer_common::{Error, MakeError, Progress, Reporter, Result};
use vkinfer_model::CacheFormat;
use vkinfer_plan::{Device, rig_file};
use vkinfer_vulkan::{Card, Instance};

use crate::backend::Backend;
use crate::benchmark::SpeedReport;
use crate::kernels::{Effort, usual_model};
use crate::{Checkup, DeviceInfo, DeviceKind, Kernels, Measured, speeds};
use vkinfer_common::files::write_text_file;

/// The devices of the machine that this runs on.
pub struct Machine {
    /// One for each of `cards`, then the cards that Vulkan cannot see, then the CPU.
    pub(crate) infos: Vec<DeviceInfo>,
    cards: Vec<Card>,
    vulkan_problem: Option<String>,
}

/// Applies `VKINFER_HIDE`, a list of optional features; `VKINFER_BREAK`, a fault; and
/// `VKINFER_EMULATE`, an order of matrix elements.
fn as_rehearsed(mut card: Card) -> Card {
    card.rehearsal = std::env::var("VKINFER_BREAK").ok().filter(|text| !text.is_empty()).as_deref().map(Into::into);
    let hidden = std::env::var("VKINFER_HIDE").unwrap_or_default().to_lowercase();
    let poorer = hidden.split([',', ' ']).filter(|name| !name.is_empty()).try_fold(card.clone(), Card::without);
    let emulated = std::env::var("VKINFER_EMULATE").ok().filter(|name| !name.is_empty());
    let rehearsed = poorer.map_err(|cause| format!("in VKINFER_HIDE, {cause}")).and_then(|poorer| {
        let emulating = emulated.iter().try_fold(poorer, |card, name| card.emulating(&name.to_lowercase()));
        emulating.map_err(|cause| format!("in VKINFER_EMULATE, {cause}"))
    });
    rehearsed.unwrap_or_else(|cause| {
        card.unusable = Some(cause);
        card
    })
}

fn with_peers_if_asked(card: Card) -> Card {
    let value = std::env::var("VKINFER_P2P").unwrap_or_default().trim().to_lowercase();
    if ["", "0", "false", "no", "off"].contains(&&*value) { card } else { card.sharing_memory() }
}

impl Machine {
    /// Finds this machine's devices. Without Vulkan, there is only the CPU.
    pub fn detect() -> Machine {
        let found = Instance::new().and_then(|instance| instance.cards());
        let (vulkan_problem, cards) = (found.as_ref().err().map(ToString::to_string), found.unwrap_or_default());
        let cards: Vec<_> = cards.into_iter().map(as_rehearsed).map(with_peers_if_asked).collect();
        let visible = std::env::var("GGML_VK_VISIBLE_DEVICES").ok();
        let seen = cards.iter().map(survey::describe).collect();
        let mut infos =
            survey::survey(seen, &sysfs::cards(Path::new("/")), visible.as_deref(), vulkan_problem.as_deref());
        infos.push(host::describe());
        Machine { infos, cards, vulkan_problem }
    }

    /// The CPU alone, without starting any driver.
    pub(crate) fn cpu_only() -> Machine {
        Machine { infos: vec![host::describe()], cards: Vec::new(), vulkan_problem: None }
    }

    /// Every card, then the CPU.
    pub fn devices(&self) -> &[DeviceInfo] {
        &self.infos
    }

    /// Why there is no Vulkan device at all, and what to install.
    pub fn vulkan_problem(&self) -> Option<&str> {
        self.vulkan_problem.as_deref()
    }

    /// Tunes and benchmarks every usable device, for a few seconds each, and replaces the cached results.
    pub fn measure(&mut self, on_progress: impl Fn(Progress) + Send + Sync + 'static) -> Result<()> {
        let reporter = Reporter(std::sync::Arc::new(on_progress));
        for index in self.runnable().collect::<Vec<_>>() {
            let speeds = self.with_speeds(index, &reporter, true)?.speeds;
            let vkinfer_plan::Speeds { weights_gbs, cache_gbs, prefill_tflops, dispatch_us, hop_us, link_gbs, .. } =
                speeds;
            self.infos[index].measured =
                Some(Measured { weights_gbs, cache_gbs, prefill_tflops, dispatch_us, hop_us, link_gbs });
        }
        Ok(())
    }

    /// Writes a rig file of the CPU and the cards that are used, measuring any that have not been.
    ///
    /// Software drivers are included only if there is no such card.
    pub fn save_rig(
        &self,
        path: impl AsRef<Path>,
        on_progress: impl Fn(Progress) + Send + Sync + 'static,
    ) -> Result<()> {
        let reporter = Reporter(std::sync::Arc::new(on_progress));
        let devices = self
            .worth_reporting()
            .map(|index| self.with_speeds(index, &reporter, false))
            .collect::<Result<Vec<_>>>()?;
        let (hosts, cards): (Vec<_>, Vec<_>) = devices.into_iter().partition(Device::is_host);
        write_text_file(path.as_ref(), &rig_file::write(&hosts[0], &cards).map_err(Error::plan)?)
    }

    /// Checks every kernel against the reference, on the named devices.
    ///
    /// With no names, those are the CPU and the cards that are used, or software drivers if there is no such card.
    pub fn check(
        &self,
        devices: impl IntoIterator<Item = impl Into<String>>,
        kernels: Kernels,
        on_progress: impl Fn(Progress) + Send + Sync + 'static,
    ) -> Result<Checkup> {
        let (names, (present, indices)): (Vec<String>, _) =
            (devices.into_iter().map(Into::into).collect(), self.present());
        let mut chosen: Vec<_> =
            selection::find_all(&names, &present, Some(self))?.into_iter().map(|at| indices[at]).collect();
        chosen.extend(self.worth_reporting().filter(|_| names.is_empty()));
        let with_backend = |&index: &usize| {
            Ok((self.infos[index].clone(), self.backend(index, kernels, crate::cores::default_threads())?))
        };
        let devices_to_check = chosen.iter().map(with_backend).collect::<Result<Vec<_>>>()?;
        let others =
            (0..self.infos.len()).filter(|index| !chosen.contains(index)).map(|index| self.infos[index].clone());
        Ok(Checkup::of(
            devices_to_check,
            others.collect(),
            self.vulkan_problem.clone(),
            &Reporter(std::sync::Arc::new(on_progress)),
        ))
    }

    /// As [`Machine::check`], and then tunes and benchmarks each card, on random models.
    ///
    /// That takes a few minutes for each. If `llama-bench` is on the `PATH`, it is run on the same models, which are
    /// written to temporary files of up to 1.2 GB.
    pub fn check_speed(
        &self,
        devices: impl IntoIterator<Item = impl Into<String>>,
        kernels: Kernels,
        on_progress: impl Fn(Progress) + Send + Sync + 'static,
    ) -> Result<Checkup> {
        let reporter = Reporter(std::sync::Arc::new(on_progress));
        let forward = reporter.clone();
        let mut checkup = self.check(devices, kernels, move |progress| forward.0(progress))?;
        for (index, info) in self.infos[..self.cards.len()].iter().enumerate() {
            checkup.add_speed(&info.id, || {
                let device = self.device(index);
                let Backend::Vulkan(card) = self.backend(index, kernels, 1)? else { unreachable!("it is a card") };
                Ok(SpeedReport::measure(&card, kernels, &device, &reporter))
            });
        }
        if checkup.has(&self.infos[self.host_index()].id) {
            reporter.note("the CPU is checked but not timed; `vkinfer bench MODEL --device cpu` times it");
        }
        Ok(checkup)
    }

    /// The CPU and the cards that are used. Software drivers count only if there is no such card.
    fn worth_reporting(&self) -> impl Iterator<Item = usize> {
        let any_card = self.infos[..self.cards.len()].iter().any(|info| info.used);
        self.runnable().filter(move |&index| self.infos[index].used || !any_card)
    }

    fn host_index(&self) -> usize {
        self.infos.len() - 1
    }

    fn runnable(&self) -> impl Iterator<Item = usize> {
        self.cards.iter().filter(|card| card.unusable.is_none()).map(|card| card.index).chain([self.host_index()])
    }

    fn with_speeds(&self, index: usize, reporter: &Reporter, afresh: bool) -> Result<Device> {
        let (mut device, mut backend) =
            (self.device(index), self.backend(index, Kernels::Auto, crate::cores::default_threads())?);
        if let Backend::Vulkan(card) = &mut backend {
            if afresh {
                card.forget_times(reporter);
            }
            let effort = if afresh { Effort::Thorough } else { Effort::Quick };
            let tuned =
                usual_model().and_then(|model| card.tune(&model, CacheFormat::F16, device.budget(), effort, reporter));
            tuned.map_err(|fault| Error::fault(&device, &fault))?;
        }
        device.speeds = speeds::of(&device, &backend, &[], reporter, afresh)?;
        Ok(device)
    }
}

impl std::fmt::Debug for Machine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(&self.infos).finish()
    }
}
