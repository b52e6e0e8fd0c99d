//! All that a plan is made from, apart from the model.

mod gather;
mod settings;

use std::sync::Arc;

pub use settings::{DeviceSettings, OtherMachine};

use vkinfer_common::{Error, MakeError, Result};
use vkinfer_model::{Model, Projector};
use vkinfer_plan::{Device, Placement, Planner, Request, TowerPlan};

use crate::backend::Backend;

/// A card that another model uses counts as this much slower, so that an equal card which is free is preferred.
const SHARED_SLOWDOWN: f64 = 2.0;

#[derive(Clone)]
pub struct Situation {
    pub devices: Vec<Device>,
    /// One for each of this machine's devices, which come first. A rig file has none.
    pub backends: Vec<Backend>,
    pub request: Request,
    pub draft: Option<Arc<Model>>,
    pub projector: Option<Arc<Projector>>,
    /// Set by the first [`Situation::place`], and taken off its device's memory from then on.
    pub tower: Option<TowerPlan>,
    /// False where the devices' speeds are stand-ins, because nothing depended on them.
    pub has_speeds: bool,
    /// The ranks of the groups that are to use a peer-to-peer all-reduce.
    pub peer_groups: Vec<Vec<usize>>,
    /// Hosts that are real and uncapped, where mapped weights may exceed the free memory.
    pageable: Vec<usize>,
    /// For each device, the bytes of its reserve that were seen to be in use.
    in_use: Vec<u64>,
    pub notes: Vec<String>,
}

/// A stage of another model.
#[derive(Clone, Debug)]
pub struct Neighbour {
    pub device: String,
    pub bytes: u64,
    pub is_loaded: bool,
}

impl Situation {
    pub fn described(devices: Vec<Device>, request: Request) -> Situation {
        let (in_use, (backends, pageable, notes)) = (vec![0; devices.len()], Default::default());
        Situation {
            devices,
            backends,
            request,
            draft: None,
            projector: None,
            tower: None,
            has_speeds: true,
            peer_groups: Vec::new(),
            pageable,
            in_use,
            notes,
        }
    }

    /// Leaves other models their memory. Not every driver reports what a loaded one has taken.
    pub fn beside(mut self, neighbours: &[Neighbour]) -> Situation {
        let mut pooled = 0;
        for (device, in_use) in self.devices.iter_mut().zip(self.in_use.iter().chain(std::iter::repeat(&0))) {
            let on_device = || neighbours.iter().filter(|neighbour| neighbour.device == device.id);
            let bytes = |is_loaded| {
                on_device().filter(|other| other.is_loaded == is_loaded).map(|other| other.bytes).sum::<u64>()
            };
            let (taken, is_shared) = (bytes(true).saturating_sub(*in_use) + bytes(false), on_device().next().is_some());
            device.reserve = device.memory.min(device.reserve + taken);
            pooled += device.pool.map_or(0, |_| taken);
            if is_shared && !device.is_host() {
                device.speeds.slow_down(SHARED_SLOWDOWN);
            }
        }
        self.devices
            .iter_mut()
            .filter_map(|device| device.pool.as_mut())
            .for_each(|pool| *pool = pool.saturating_sub(pooled));
        self.pageable.retain(|_| neighbours.is_empty());
        self
    }

    /// As it would be if these loaded models were not.
    pub fn without(mut self, neighbours: &[Neighbour]) -> Situation {
        let mut pooled = 0;
        for (device, in_use) in self.devices.iter_mut().zip(&mut self.in_use) {
            let theirs = neighbours.iter().filter(|other| other.is_loaded && other.device == device.id);
            // A driver also reports its own memory for a model, of which the margin allows for some.
            let allowance = |other: &Neighbour| other.bytes + Device::default_reserve(device.kind, false);
            let freed = theirs.map(allowance).sum::<u64>().min(*in_use);
            (device.reserve, *in_use) = (device.reserve.saturating_sub(freed), *in_use - freed);
            pooled += device.pool.map_or(0, |_| freed);
        }
        self.devices.iter_mut().filter_map(|device| device.pool.as_mut()).for_each(|pool| *pool += pooled);
        self
    }

    /// One plan for each replica.
    pub fn place(&mut self, model: &Model) -> Result<Vec<vkinfer_plan::Plan>> {
        let attempt = |situation: &Situation| Planner::new(model, &situation.devices, &situation.request)?.replicas();
        let mut planned = attempt(self);
        if matches!(planned, Err(vkinfer_plan::Error::NoFit(_))) && self.let_host_page(model) {
            planned = attempt(self).or(planned);
            self.notes.push(
                "the model is larger than the free memory, so it is read from the disk as it runs, slowly".into(),
            );
        }
        let mut plans = planned.map_err(Error::plan)?;
        if let Some(projector) = self.projector.as_ref().filter(|_| self.tower.is_none()) {
            let planner = Planner::new(model, &self.devices, &self.request).map_err(Error::plan)?;
            let tower = planner.place_tower(projector, &plans);
            self.tower.insert(tower).take_memory(&mut self.devices);
            plans = attempt(self).map_err(Error::plan)?;
        }
        if let Placement::Saved(saved) = &self.request.placement {
            let [saved, now] = [&saved[0], &plans[0].layout].map(|layout| layout.capacity.rows);
            let note = || format!("the saved plan no longer fits with a ubatch of {saved}, so it runs with {now}");
            self.notes.extend((now < saved).then(note));
            self.notes.dedup();
        }
        self.with_drafts(model, plans)
    }

    pub fn with_drafts(&self, model: &Model, plans: Vec<vkinfer_plan::Plan>) -> Result<Vec<vkinfer_plan::Plan>> {
        let Some(draft) = &self.draft else { return Ok(plans) };
        Planner::new(model, &self.devices, &self.request)
            .and_then(|planner| planner.with_drafts(draft, plans))
            .map_err(Error::plan)
    }

    /// Lets the host hold the whole model's weights beyond its memory. Returns whether there is such a host.
    fn let_host_page(&mut self, model: &Model) -> bool {
        let (hosts, weights) = (std::mem::take(&mut self.pageable), model.weight_bytes());
        for &host in &hosts {
            let Device { memory, pool, .. } = &mut self.devices[host];
            (*memory, *pool) = (*memory + weights, pool.map(|pool| pool + weights));
        }
        !hosts.is_empty()
    }
}
