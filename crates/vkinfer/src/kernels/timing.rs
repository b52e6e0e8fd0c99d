//! Tuning: times each variant on random layers, and takes the fastest of each kind.

use std::fmt::Display;
use std::time::{Duration, Instant};

use vkinfer_gguf::Format;
use vkinfer_model::program::Blueprint;
use vkinfer_model::synthetic::Shape;
use vkinfer_model::{Capacity, Fault, Heads, Stage, Step};
use vkinfer_vulkan::kernels::{Tuning, Variants};
use vkinfer_vulkan::{Options, VulkanStage};

use super::record::{Record, RecordFile};
use super::{TunedCard, unbuildable};
use crate::progress::Reporter;

/// Variants take turns of this length, so that a clock that is
/// still rising or a busy neighbour favours none.
const ROUND: Duration = Duration::from_millis(25);
const ROUNDS: usize = 8;
/// No round starts once a kind has taken this long, not counting the first round, which compiles.
const ENOUGH: Duration = Duration::from_secs(2);
/// A later variant must beat the best guess by more than noise would.
const MARGIN: f64 = 0.98;

/// What one kind of kernel is timed on.
#[derive(Clone, Copy)]
struct Task {
    kind: &'static str,
    segment: usize,
    rows: usize,
    depth: usize,
}

/// A card's layers are those of a 7B model, and outgrow its cache. A software driver would take minutes over them.
fn workload(software: bool) -> (Shape, [Task; 3]) {
    let (hidden, feed_forward, heads, rows, depth) = match software {
        false => (4096, 11008, Heads { query: 32, kv: 8, size: 128 }, 256, 1024),
        true => (768, 1024, Heads { query: 8, kv: 2, size: 64 }, 64, 128),
    };
    let shape =
        Shape { layers: 3, hidden, feed_forward, heads, rope_dimensions: heads.size, ..Shape::awkward(Format::Q4_K) };
    let task = |kind, segment, rows, depth| Task { kind, segment, rows, depth };
    (shape, [task("matvec", 2, 1, 0), task("matmul", 1, rows, 0), task("attend", 0, rows, depth)])
}

impl Task {
    fn key(self, variant: &impl Display) -> String {
        format!("{} {variant}", self.kind)
    }

    /// Of the kernels of this kind by the device's clock, or else of the whole pass.
    fn seconds(self, stage: &mut VulkanStage) -> Result<f64, Fault> {
        let (mut step, pages) = (Step::default(), Vec::from_iter(0..stage.program().capacity.pages() as u32));
        step.push(&vec![0; self.rows], self.depth, &pages, 0);
        let mut values = (0..self.rows * stage.program().hidden).map(|index| (index % 13) as f32 - 6.0).collect();
        let start = Instant::now();
        stage.run(self.segment, &step, &mut values)?;
        let (whole, spans) = (start.elapsed(), stage.take_spans());
        let own: Duration =
            spans.iter().filter(|span| span.name.starts_with(self.kind)).map(|span| span.duration).sum();
        Ok(if own.is_zero() { whole } else { own }.as_secs_f64())
    }

    /// The least time of a few passes. The first may include compiling, and so is never the only one.
    fn round(self, stage: &mut VulkanStage, tuning: &Tuning) -> Result<f64, Fault> {
        stage.retune(tuning.clone());
        let (mut least, start) = (self.seconds(stage)?, Instant::now());
        while start.elapsed() < ROUND {
            least = least.min(self.seconds(stage)?);
        }
        Ok(least)
    }

    fn race(self, stage: &mut VulkanStage, runners: &[(String, Tuning)], record: &mut Record) -> Result<(), Fault> {
        let (mut times, mut compiled) = (vec![Some(f64::MAX); runners.len()], None);
        for _ in 0..ROUNDS {
            for (time, (_, tuning)) in times.iter_mut().zip(runners).filter(|(time, _)| time.is_some()) {
                *time = match self.round(stage, tuning) {
                    Ok(seconds) => time.map(|least| least.min(seconds)),
                    Err(Fault::Compile(_)) => None,
                    Err(fault) => return Err(fault),
                };
            }
            if compiled.get_or_insert_with(Instant::now).elapsed() > ENOUGH {
                break;
            }
        }
        record.seconds.extend(runners.iter().map(|(key, _)| key.clone()).zip(times));
        Ok(())
    }

    /// Variants that were never timed are passed over. With no times at all, this is the first.
    fn fastest<V: Copy + Display>(self, variants: &[V], record: &Record) -> V {
        let seconds = |variant: V| record.seconds.get(&self.key(&variant)).copied().flatten().unwrap_or(f64::INFINITY);
        variants
            .iter()
            .fold(variants[0], |best, &other| if seconds(other) < MARGIN * seconds(best) { other } else { best })
    }
}

impl TunedCard {
    /// Times the variants that the cache lacks, or all if `afresh`. With too little `room` for that, it keeps guesses.
    pub fn tune(&mut self, room: u64, reporter: &Reporter, afresh: bool) -> Result<(), Fault> {
        let (file, base) = (RecordFile::of_kind(&self.card), &self.tuning);
        let mut record = file.read();
        if afresh {
            record.seconds.clear();
        }
        let variants = Variants::of(&base.features, self.forced).map_err(Fault::Device)?;
        let (shape, tasks @ [decode, prefill, attend]) = workload(base.features.software);
        // Float matrices have the same tiles, so they go by the same times.
        let matmuls =
            variants.matmul.iter().chain(variants.float_matmul.iter().filter(|own| !variants.matmul.contains(own)));
        let mut races: [Vec<_>; 3] = [
            variants.matvec.iter().map(|&matvec| (decode.key(&matvec), Tuning { matvec, ..base.clone() })).collect(),
            matmuls.map(|&matmul| (prefill.key(&matmul), Tuning { matmul, ..base.clone() })).collect(),
            variants
                .attention
                .iter()
                .map(|&attention| (attend.key(&attention), Tuning { attention, ..base.clone() }))
                .collect(),
        ];
        races.iter_mut().for_each(|runners| runners.retain(|(key, _)| !record.seconds.contains_key(key)));

        if races.iter().any(|runners| !runners.is_empty())
            && let Some(mut stage) =
                self.track(&shape, Capacity::new(attend.rows, attend.depth + attend.rows, 1), room)?
        {
            reporter.note(format!("tuning {}; the result is kept", self.name()));
            tasks.iter().zip(&races).try_for_each(|(task, runners)| task.race(&mut stage, runners, &mut record))?;
            file.write(&record, reporter);
        }
        self.tuning = Tuning {
            matvec: decode.fastest(&variants.matvec, &record),
            matmul: prefill.fastest(&variants.matmul, &record),
            float_matmul: prefill.fastest(&variants.float_matmul, &record),
            attention: attend.fastest(&variants.attention, &record),
            ..base.clone()
        };
        Ok(())
    }

    /// A stage with the tasks' segments, if there is room for one.
    fn track(&self, shape: &Shape, capacity: Capacity, room: u64) -> Result<Option<VulkanStage>, Fault> {
        let program =
            |model| Blueprint::new(model, capacity, self.card.target()).program(&[0..1, 1..2, 2..2 * shape.layers]);
        let outline = shape.outline(|_| shape.format).map_err(unbuildable)?;
        if program(&outline).map_err(unbuildable)?.bytes() > room {
            return Ok(None);
        }
        let (file, model) = shape.build(0).map_err(unbuildable)?;
        let options = Options { trace: true, ..Options::new(self.tuning.clone()) };
        match VulkanStage::new(&self.card, &file, program(&model).map_err(unbuildable)?, options) {
            Err(Fault::OutOfMemory { .. }) => Ok(None),
            opened => opened.map(Some),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fastest_wins_unless_it_is_within_noise_of_the_guess() {
        let task = workload(false).1[0];
        let fastest = |times: &[(&str, Option<f64>)]| {
            let seconds = times.iter().map(|(name, time)| (task.key(name), *time)).collect();
            task.fastest(&["guess", "second", "third"], &Record { seconds, ..Record::default() })
        };
        assert_eq!(fastest(&[]), "guess");
        assert_eq!(fastest(&[("guess", Some(1.0)), ("second", Some(0.99))]), "guess");
        assert_eq!(fastest(&[("guess", Some(1.0)), ("second", Some(0.5)), ("third", Some(0.7))]), "second");
        assert_eq!(fastest(&[("guess", None), ("second", None), ("third", Some(9.0))]), "third");
    }
}
