//! A layout with its bytes and times worked out.

use std::ops::Range;

use crate::cost::{Nanos, Visit};
use crate::error::{Error, Result};
use crate::parts::parts;
use crate::size::show;
use crate::{Device, Layout, Part, Planner, Prediction};

#[derive(Clone, Debug)]
pub struct Plan {
    pub layout: Layout,
    /// In order of first use.
    pub stages: Vec<StagePlan>,
    pub predicted: Prediction,
    /// Tokens per second in all while every sequence decodes.
    pub loaded_tps: f64,
    /// What the predictions are for.
    pub depth: usize,
    pub prompt: usize,
    /// Where the model that drafts for it runs.
    pub draft: Option<Box<Plan>>,
}

#[derive(Clone, Debug)]
pub struct StagePlan {
    pub device: Device,
    /// Its index among the planner's devices.
    pub index: usize,
    /// Its place in the pipeline, which the ranks of a group have in common.
    pub place: usize,
    /// In a group, how much of the group's weights it holds.
    pub share: Option<f64>,
    pub ranges: Vec<Range<usize>>,
    pub parts: Vec<Part>,
    pub streams: bool,
    /// How many experts it caches of each layer between its ranges.
    pub cached_experts: usize,
    pub bytes: u64,
    /// Parts of `bytes`. The rest is weights.
    pub cache_bytes: u64,
    pub scratch_bytes: u64,
    /// For one token, and for one chunk of the prompt. In a group they are the whole group's.
    pub decode_seconds: f64,
    pub prefill_seconds: f64,
}

impl Plan {
    /// The first stage at each place.
    pub fn places(&self) -> impl Iterator<Item = &StagePlan> + Clone {
        self.stages.chunk_by(|a, b| a.place == b.place).map(|ranks| &ranks[0])
    }
}

impl StagePlan {
    pub fn weight_bytes(&self) -> u64 {
        self.bytes - self.cache_bytes - self.scratch_bytes
    }
}

impl Planner<'_> {
    /// A stage's total bytes, and how many of them are scratch.
    pub(crate) fn stage_bytes(&self, layout: &Layout, device: usize, ranges: &[Range<usize>]) -> Result<(u64, u64)> {
        let streams = layout.streaming.is_some_and(|streaming| streaming.device == device);
        let footprint = self.footprint_of(layout.capacity, self.devices[device].target, layout.group_of(device));
        let no_fit = |problem| Error::NoFit(format!("{}: {problem}", self.devices[device].id));
        let (footprint, size) = (footprint.map_err(no_fit)?, layout.cached_experts(device));
        let cached = (size > 0).then(|| self.cached_footprint(layout.capacity, self.devices[device].target, size));
        let caches: u64 = cached
            .transpose()
            .map_err(no_fit)?
            .map_or(0, |cached| ranges.windows(2).map(|pair| cached.block_bytes(&(pair[0].end..pair[1].start))).sum());
        let scratch = footprint.scratch_bytes(ranges.last().map_or(0, |blocks| blocks.end), streams);
        Ok((scratch + caches + ranges.iter().map(|blocks| footprint.block_bytes(blocks)).sum::<u64>(), scratch))
    }

    /// Whether a range that ends at this block parts a layer from a KV cache which it reads.
    pub(crate) fn parts_a_shared_cache(&self, end: usize) -> bool {
        (self.inseparable.start + 1..self.inseparable.end).contains(&end)
    }

    pub(crate) fn check_cut(&self, end: usize) -> Result<()> {
        if self.parts_a_shared_cache(end) {
            let Range { start, end: last } = self.inseparable;
            let layers = format!("layers {} to {}", start / 2, (last / 2).min(self.model.layers.len() - 1));
            return Err(Error::Request(format!(
                "{layers} share their KV caches, so they must be on one device; split at layer {} or earlier",
                start / 2
            )));
        }
        Ok(())
    }

    /// Says which device a layout overfills, and by how much.
    pub fn check_fit(&self, layout: &Layout) -> Result<()> {
        let mut in_pool = Vec::new();
        layout.route.iter().try_for_each(|(_, blocks)| self.check_cut(blocks.end))?;
        for (device, ranges) in layout.stages(self.model) {
            let (bytes, _) = self.stage_bytes(layout, device, &ranges)?;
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
        let (mut stages, places) = (Vec::new(), layout.places(self.model));
        for (index, ranges) in layout.stages(self.model) {
            let (bytes, scratch_bytes) = self.stage_bytes(&layout, index, &ranges)?;
            let (group, shard) = (layout.group_of(index), layout.share_of(self.model, index));
            let (first, division) =
                group.map_or((index, None), |(group, rank)| (group.ranks[0], Some((group.division(self.model), rank))));
            let seconds = |time: fn(&Visit) -> Nanos| {
                visits.iter().filter(|visit| visit.device == first).map(time).sum::<Nanos>() as f64 / 1e9
            };
            let blocks = ranges.iter().cloned().flatten();
            stages.push(StagePlan {
                device: self.devices[index].clone(),
                index,
                place: places.iter().position(|(device, _)| *device == first).unwrap_or(0),
                share: group.map(|_| 0.0),
                parts: parts(self.model, &ranges, |block| {
                    division.as_ref().map_or(1.0, |(division, rank)| division.share(block, *rank))
                }),
                streams: layout.streaming.is_some_and(|streaming| streaming.device == index),
                cached_experts: if ranges.len() > 1 { layout.cached_experts(index) } else { 0 },
                bytes,
                cache_bytes: blocks
                    .map(|block| shard.as_ref().unwrap_or(self.model).cache_bytes(block, layout.capacity))
                    .sum(),
                scratch_bytes,
                decode_seconds: seconds(|visit| visit.decode),
                prefill_seconds: seconds(|visit| visit.prefill),
                ranges,
            });
        }
        for ranks in stages.chunk_by_mut(|a, b| a.place == b.place) {
            let total: u64 = ranks.iter().map(StagePlan::weight_bytes).sum();
            ranks
                .iter_mut()
                .for_each(|stage| stage.share = stage.share.map(|_| stage.weight_bytes() as f64 / total as f64));
        }
        Ok(Plan {
            predicted: self.predict(&layout),
            loaded_tps: self.workload.loaded_tps(self.devices, &layout),
            layout,
            stages,
            depth: self.request.depth,
            prompt: self.request.prompt,
            draft: None,
        })
    }
}
