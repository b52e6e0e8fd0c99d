//! Rank 0's side: other ranks' devices as the planner sees them, and their stages.

use std::time::Instant;

use serde::de::DeserializeOwned;
use vkinfer_model::program::Target;
use vkinfer_model::{Fault, Shortlist, Span, Stage, Step};
use vkinfer_plan::{Device, DeviceKind};

use super::LINK;
use super::link::{Channel, Link, REQUESTS};
use super::wire::{self, Fingerprint, Offer, Refusal, Request, Run, Shortlists};
use crate::backend::{Backend, Order};
use crate::machine::{Situation, binding_note, speeds};
use crate::{Error, ErrorKind, ModelFile, Result};

/// About a chunk of a prompt.
const PROBE_FLOATS: usize = 1 << 19;

#[derive(Clone, Copy)]
pub(crate) struct Leader(pub(super) &'static Link);

#[derive(Clone, Debug)]
pub(crate) struct RemoteDevice {
    rank: usize,
    /// Among that rank's offers for this model.
    index: usize,
    model: Fingerprint,
}

pub(crate) struct RemoteStage {
    rank: usize,
    channel: Channel,
    allocated_bytes: u64,
}

impl Channel {
    fn answer<T: DeserializeOwned>(&self, rank: usize) -> std::result::Result<(T, Vec<f32>), Fault> {
        let (answer, floats) = wire::unpack::<std::result::Result<T, Refusal>>(&self.link.receive(rank, self.id))?;
        Ok((answer?, floats))
    }

    fn ask<T: DeserializeOwned>(&self, rank: usize, request: Request, floats: &[f32]) -> std::result::Result<T, Fault> {
        self.link.send(rank, REQUESTS, &wire::pack(&(self.id, request), &[floats]));
        self.answer(rank).map(|(answer, _)| answer)
    }
}

impl Leader {
    /// The median seconds to send so many floats and get them back.
    fn round_trip(self, rank: usize, floats: usize, times: usize) -> std::result::Result<f64, Fault> {
        let (channel, floats) = (self.0.channel(), vec![0.0; floats]);
        let time = |_| {
            let start = Instant::now();
            channel.ask(rank, Request::Echo, &floats).map(|()| start.elapsed())
        };
        let mut all = (0..times).map(time).collect::<std::result::Result<Vec<_>, _>>()?;
        Ok(all.select_nth_unstable(times / 2).1.as_secs_f64())
    }

    /// Adds every other rank's devices, each with the network in its hop and its link.
    pub fn gather(self, file: &ModelFile, situation: &mut Situation) -> Result<()> {
        let model = wire::fingerprint(&file.gguf);
        situation.notes.extend(binding_note());
        for rank in 1..self.0.size {
            let failed = |fault| Error::new(ErrorKind::Device, format!("rank {rank}: {fault}"));
            let offers: Vec<Offer> = self.0.channel().ask(rank, Request::Survey { model }, &[]).map_err(failed)?;
            let (delay, carrying) = (
                self.round_trip(rank, 0, 21).map_err(failed)?,
                self.round_trip(rank, PROBE_FLOATS, 3).map_err(failed)?,
            );
            let network_gbs = (8 * PROBE_FLOATS) as f64 / 1e9 / (carrying - delay).max(carrying / 2.0);
            for (index, Offer { id, name, memory, reserve, max_binding, speeds }) in offers.into_iter().enumerate() {
                let mut speeds = speeds::from_text(&speeds)
                    .ok_or_else(|| failed(Fault::Device("its speeds cannot be read".into())))?;
                (speeds.hop_us, speeds.link_gbs) =
                    (speeds.hop_us + delay * 1e6, 1.0 / (1.0 / speeds.link_gbs + 1.0 / network_gbs));
                let (id, target) = (
                    format!("{id}@{rank}"),
                    max_binding.map_or(Target::Host, |max_binding| Target::Device { max_binding }),
                );
                let (kind, pci_address, driver, pool) = (DeviceKind::Card, None, None, None);
                situation.devices.push(Device {
                    id,
                    name,
                    pci_address,
                    driver,
                    kind,
                    rank,
                    memory,
                    reserve,
                    pool,
                    target,
                    speeds,
                });
                situation.backends.push(Backend::Remote(RemoteDevice { rank, index, model }));
            }
        }
        Ok(())
    }

    pub(super) fn dismiss(self) {
        (1..self.0.size).for_each(|rank| self.0.send(rank, REQUESTS, &wire::pack(&(0, Request::Leave), &[])));
    }
}

impl RemoteDevice {
    pub fn open(&self, order: &Order) -> std::result::Result<RemoteStage, Fault> {
        let (RemoteDevice { rank, index, model }, channel) = (self.clone(), LINK.wait().channel());
        let allocated_bytes = channel.ask(rank, Request::Open { model, device: index, order: order.clone() }, &[])?;
        Ok(RemoteStage { rank, channel, allocated_bytes })
    }
}

impl RemoteStage {
    fn send(&self, run: Option<Run>, floats: &[&[f32]]) {
        self.channel.link.send(self.rank, self.channel.id, &wire::pack(&run, floats));
    }
}

impl Stage for RemoteStage {
    fn run(
        &mut self,
        segment: usize,
        step: &Step,
        values: &mut Vec<f32>,
    ) -> std::result::Result<Vec<Shortlist>, Fault> {
        self.send(Some(Run { segment, step: step.clone(), values: values.len() }), &[values, &step.extras]);
        let lists: Shortlists;
        (lists, *values) = self.channel.answer(self.rank)?;
        Ok(lists
            .into_iter()
            .map(|list| list.into_iter().map(|(token, bits)| (token, f32::from_bits(bits))).collect())
            .collect())
    }

    fn allocated_bytes(&self) -> u64 {
        self.allocated_bytes
    }

    fn take_spans(&mut self) -> Vec<Span> {
        Vec::new()
    }
}

impl Drop for RemoteStage {
    /// Waits, so that the memory is free for whatever is opened next.
    fn drop(&mut self) {
        self.send(None, &[]);
        drop(self.channel.answer::<()>(self.rank));
    }
}
