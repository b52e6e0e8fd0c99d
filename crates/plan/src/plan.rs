//! A layout with its bytes and times worked out.

use std::ops::Range;

use crate::cost::Visit;
use crate::error::{Error, Result};
use crate::size::show;
use crate::{Device, Layout, Planner, Prediction};

#[derive(Clone, Debug)]
pub struct Plan {
    pub layout: Layout,
    /// In order of first use.
    pub stages: Vec<StagePlan>,
    pub predicted: Prediction,
    /// What the prediction is for.
    pub depth: usize,
    pub prompt: usize,
    pub layer_count: usize,
}

#[derive(Clone, Debug)]
pub struct StagePlan {
    pub device: Device,
    pub units: Range<usize>,
    pub streams: bool,
    pub bytes: u64,
    /// Of `bytes`. The rest is weights.
    pub cache_bytes: u64,
    pub scratch_bytes: u64,
    /// For one token, and for one chunk of the prompt.
    pub decode_seconds: f64,
    pub prefill_seconds: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PartKind {
    Mixer,
    FeedForward,
    Head,
}

/// The units of one kind in a stage. The head counts as one more layer after the last.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    pub kind: PartKind,
    pub layers: Range<usize>,
}

impl StagePlan {
    pub fn parts(&self, layer_count: usize) -> Vec<Part> {
        let (start, end) = (self.units.start, self.units.end.min(2 * layer_count));
        let head = layer_count..layer_count + usize::from(self.units.end > 2 * layer_count);
        let parts = [
            (PartKind::Mixer, start.div_ceil(2)..end.div_ceil(2)),
            (PartKind::FeedForward, start / 2..end / 2),
            (PartKind::Head, head),
        ];
        parts.into_iter().filter(|(_, layers)| !layers.is_empty()).map(|(kind, layers)| Part { kind, layers }).collect()
    }

    pub fn weight_bytes(&self) -> u64 {
        self.bytes - self.cache_bytes - self.scratch_bytes
    }

    /// As `0-11, 12 attention`, for people.
    pub fn holdings(&self, layer_count: usize) -> String {
        let (start, end) = (self.units.start, self.units.end.min(2 * layer_count));
        let whole = start.div_ceil(2)..end / 2;
        let words = [
            (start % 2 == 1).then(|| format!("{} ffn", start / 2)),
            (whole.len() == 1).then(|| whole.start.to_string()),
            (whole.len() > 1).then(|| format!("{}-{}", whole.start, whole.end - 1)),
            (end % 2 == 1 && start < end).then(|| format!("{} attention", end / 2)),
            (self.units.end > 2 * layer_count).then(|| "head".into()),
            self.streams.then(|| "streaming".into()),
        ];
        words.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }
}

impl Planner<'_> {
    fn stage_bytes(&self, layout: &Layout, device: usize, units: &Range<usize>) -> Result<(u64, u64)> {
        let streams = layout.streaming.is_some_and(|streaming| streaming.device == device);
        let footprint = self.footprint(layout.capacity, self.devices[device].target);
        let footprint = footprint.map_err(|problem| Error::NoFit(format!("{}: {problem}", self.devices[device].id)))?;
        let bytes = footprint.bytes(units, streams);
        Ok((bytes, bytes - (footprint.before[units.end] - footprint.before[units.start])))
    }

    /// Says which device a layout overfills, and by how much.
    pub fn check_fit(&self, layout: &Layout) -> Result<()> {
        let mut in_pool = Vec::new();
        for (device, units) in layout.stages() {
            let (bytes, _) = self.stage_bytes(layout, device, &units)?;
            in_pool.extend(self.devices[device].pool.map(|pool| (&self.devices[device], pool, bytes)));
            let (id, budget, context) =
                (&self.devices[device].id, self.devices[device].budget(), layout.capacity.context);
            if bytes > budget {
                let (needed, short) = (show(bytes), show(bytes - budget));
                return Err(Error::NoFit(format!(
                    "at a context of {context}, {id} would need {needed} ({bytes} bytes) and may use {budget} bytes: {short} too little"
                )));
            }
        }
        for (device, pool, _) in in_pool.iter().filter(|_| in_pool.iter().any(|(device, ..)| !device.is_host())) {
            // The host's weights can be dropped and read again, so they need not crowd out an integrated GPU.
            let sharers = in_pool.iter().filter(|(other, ..)| device.is_host() || !other.is_host());
            let taken: u64 = sharers.map(|(.., bytes)| bytes).sum();
            if taken > *pool {
                let (taken, pool) = (show(taken), show(*pool));
                return Err(Error::NoFit(format!(
                    "an integrated GPU uses the host's memory, so {taken} of that would be needed, and there is {pool}"
                )));
            }
        }
        Ok(())
    }

    pub fn describe(&self, layout: Layout) -> Result<Plan> {
        let visits = self.workload.visits(self.devices, &layout);
        let mut stages = Vec::new();
        for (index, (device, units)) in layout.stages().into_iter().enumerate() {
            let (bytes, scratch_bytes) = self.stage_bytes(&layout, device, &units)?;
            let Visit { decode, prefill, .. } = visits.get(index).copied().unwrap_or_default();
            stages.push(StagePlan {
                device: self.devices[device].clone(),
                streams: layout.streaming.is_some_and(|streaming| streaming.device == device),
                bytes,
                cache_bytes: units.clone().map(|unit| self.model.unit(unit).cache_bytes(layout.capacity)).sum(),
                scratch_bytes,
                decode_seconds: decode as f64 / 1e9,
                prefill_seconds: prefill as f64 / 1e9,
                units,
            });
        }
        let (depth, prompt, layer_count) = (self.request.depth, self.request.prompt, self.model.layers.len());
        Ok(Plan { predicted: self.predict(&layout), layout, stages, depth, prompt, layer_count })
    }
}
