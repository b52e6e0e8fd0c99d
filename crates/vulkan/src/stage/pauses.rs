//! Batches that need the host on their way. All their work is submitted at once, behind gates that the host opens.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use vkinfer_model::{Encoding, Fault, Need, Pause};

use super::VulkanStage;
use super::recording::{Reason, Step};
use crate::queue::Serial;

/// The steps of a batch, or of one half.
pub(super) struct Lane {
    pub steps: Vec<Step>,
    pub frame: usize,
    pub rows: Range<usize>,
}

pub(super) struct Awaited {
    reason: Reason,
    /// The submit after which it comes.
    serial: Serial,
    frame: usize,
    rows: Range<usize>,
}

impl VulkanStage {
    /// Several lanes take turns, each up to its next pause. Returns the last submit, and the pauses in their order.
    pub(super) fn submit_lanes(&mut self, lanes: &[Lane]) -> Result<(Serial, VecDeque<Awaited>), Fault> {
        let turns_of = |lane: &'_ Lane| {
            Vec::from_iter(lane.steps.split_inclusive(|step| matches!(step, Step::Pause(_))).map(<[_]>::to_vec))
        };
        let (turns, mut serial, mut pauses) = (Vec::from_iter(lanes.iter().map(turns_of)), 0, VecDeque::new());
        for turn in 0..turns[0].len() {
            for (lane, step) in
                lanes.iter().zip(&turns).flat_map(|(lane, turns)| turns[turn].iter().map(move |step| (lane, step)))
            {
                match *step {
                    Step::Run(ref commands) => serial = self.queue.add(vec![commands.clone()])?,
                    Step::Pause(reason) => {
                        pauses.push_back(Awaited { reason, serial, frame: lane.frame, rows: lane.rows.clone() })
                    }
                    Step::Gate => self.queue.add_gate(),
                }
            }
        }
        self.queue.send_ready().map(|()| (serial, pauses))
    }

    pub(super) fn next_pause(&mut self) -> Result<Option<Pause<'_>>, Fault> {
        let next = self.in_flight.front_mut().and_then(|flight| flight.pauses.pop_front());
        let Some(Awaited { reason, serial, frame, rows }) = next else { return Ok(None) };
        // In decoding the next pause is always near, so it is polled for.
        self.queue.wait(serial, Some(Instant::now()))?;
        let (need, encoding, words) = match reason {
            Reason::AllReduce { has_share, encoding } => {
                (Need::AllReduce { has_share }, encoding, encoding.words(self.program.hidden))
            }
            Reason::Peers => {
                return Ok(Some(Pause { need: Need::Peers, rows, encoding: Encoding::Floats, values: &mut [] }));
            }
            Reason::Experts { block } => {
                let routes = self.paused_routes(rows.len() * self.cached_layers[&block].used);
                let layer = self.cached_layers.get_mut(&block).expect("it was indexed above");
                let misses = layer.misses(self.queue.mapped(routes)?, rows.len())?;
                (Need::Experts { block, misses }, Encoding::Floats, layer.cache.input.stride)
            }
        };
        let values = self.queue.mapped(self.paused_values(frame, rows.len(), words))?;
        Ok(Some(Pause { need, rows, encoding, values }))
    }
}
