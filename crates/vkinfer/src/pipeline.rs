//! Carries steps through the stages.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use vkinfer_gguf::Gguf;
use vkinfer_model::{Activity, Model, Shortlist, Span, Stage, Step};
use vkinfer_plan::Device;

use crate::generation::engine_stopped;
use crate::trace::Trace;
use crate::{Error, Result};

pub(crate) struct OpenStage {
    pub device: Device,
    /// Shared because a card that streams is also reached from the host's stage.
    pub stage: Arc<Mutex<dyn Stage>>,
}

impl OpenStage {
    pub fn lock(&self) -> MutexGuard<'_, dyn Stage + 'static> {
        self.stage.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Leg {
    pub stage: usize,
    pub segment: usize,
}

pub(crate) struct Pipeline {
    pub file: Arc<Gguf>,
    pub model: Model,
    pub stages: Vec<OpenStage>,
    /// The way that a step takes. A stage that only streams is not on it.
    pub legs: Vec<Leg>,
    pub trace: Option<Trace>,
}

/// What a step's picks got: one of the two is empty.
#[derive(Debug, Default)]
pub(crate) struct Logits {
    /// `[picks, vocabulary]`; on the way there, the activations.
    pub values: Vec<f32>,
    pub shortlists: Vec<Shortlist>,
}

type Work = (Step, Logits);

impl Pipeline {
    /// Runs steps in order, and returns the logits of the last.
    ///
    /// A lone step stays on this thread, since a hop then costs no wake-up. Several get a thread for each stage, unless
    /// they come back to one.
    pub fn run(&self, steps: impl Iterator<Item = Step>) -> Result<Logits> {
        let mut steps = steps.peekable();
        let (mut logits, overlaps) =
            (Logits::default(), self.legs.len() > 1 && self.legs.iter().all(|leg| leg.segment == 0));
        while let Some(step) = steps.next() {
            if overlaps && steps.peek().is_some() {
                return self.run_overlapped(std::iter::once(step).chain(steps));
            }
            let mut work = self.embed(step);
            self.legs.iter().try_for_each(|&leg| self.run_leg(leg, &mut work))?;
            logits = work.1;
        }
        Ok(logits)
    }

    /// A stage that fails drops both of its channels, which ends the stages on either side: nothing waits for it.
    fn run_overlapped(&self, steps: impl Iterator<Item = Step>) -> Result<Logits> {
        let relay = |leg: Leg, inbox: Receiver<Work>, outbox: Option<SyncSender<Work>>| {
            let mut logits = Logits::default();
            for mut work in inbox {
                self.run_leg(leg, &mut work)?;
                match &outbox {
                    None => logits = work.1,
                    Some(outbox) if outbox.send(work).is_err() => break,
                    Some(_) => {}
                }
            }
            Ok(logits)
        };
        std::thread::scope(|scope| {
            let (mut outbox, mut threads) = (None, Vec::new());
            for &leg in self.legs.iter().rev() {
                let (sender, inbox) = sync_channel(0);
                let next = outbox.replace(sender);
                threads.insert(0, scope.spawn(move || relay(leg, inbox, next)));
            }
            if let Some(first) = outbox {
                // The stage that stopped taking steps reports why.
                let _ = steps.map(|step| self.embed(step)).try_for_each(|work| first.send(work).map_err(drop));
            }
            let outcomes: Vec<_> =
                threads.into_iter().map(|thread| thread.join().unwrap_or_else(|_| Err(engine_stopped()))).collect();
            outcomes.into_iter().try_fold(Logits::default(), |_, outcome| outcome)
        })
    }

    fn embed(&self, mut step: Step) -> Work {
        let values = self.model.embed(&self.file, &mut step);
        (step, Logits { values, shortlists: Vec::new() })
    }

    fn run_leg(
        &self,
        leg @ Leg { stage: index, segment }: Leg,
        (step, Logits { values, shortlists }): &mut Work,
    ) -> Result<()> {
        let open = &self.stages[index];
        let (mut stage, start) = (open.lock(), Instant::now());
        *shortlists = stage.run(segment, step, values).map_err(|fault| Error::fault(&open.device, &fault))?;
        if self.legs.last() == Some(&leg) {
            self.model.head.finish(values.iter_mut().chain(shortlists.iter_mut().flatten().map(|(_, logit)| logit)));
        }
        if let Some(trace) = &self.trace {
            let name = format!("{} tokens from {}", step.rows.len(), step.rows[0].position);
            trace.add(index, [Span::since(start, Activity::Pass, name)].into_iter().chain(stage.take_spans()));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use vkinfer_gguf::Format;
    use vkinfer_model::Fault;
    use vkinfer_model::synthetic::Shape;

    use super::*;

    /// Calls a function with each step's position.
    struct Scripted<F>(F);

    impl<F: FnMut(u32) -> std::result::Result<(), Fault> + Send> Stage for Scripted<F> {
        fn run(&mut self, _: usize, step: &Step, values: &mut Vec<f32>) -> std::result::Result<Vec<Shortlist>, Fault> {
            *values = vec![step.rows[0].position as f32];
            self.0(step.rows[0].position).map(|()| Vec::new())
        }

        fn allocated_bytes(&self) -> u64 {
            0
        }

        fn take_spans(&mut self) -> Vec<Span> {
            Vec::new()
        }
    }

    /// Runs 20 steps through three stages.
    fn run(script: impl Fn(usize, u32) -> std::result::Result<(), Fault> + Clone + Send + 'static) -> Result<Logits> {
        let rig = "[host]\nmemory='1G'\nbandwidth_gbs=1\ntflops=1\n[[device]]\nname='card'\ncount=3\nmemory='1G'\nbandwidth_gbs=1\ntflops=1\nlink_gbs=1";
        let stage = |(index, device)| {
            let script = script.clone();
            OpenStage { device, stage: Arc::new(Mutex::new(Scripted(move |position| script(index, position)))) }
        };
        let stages = vkinfer_plan::rig_file::parse(rig).unwrap().into_iter().take(3).enumerate().map(stage).collect();
        let (file, model) = Shape::awkward(Format::F32).build(0).unwrap();
        Pipeline {
            file: Arc::new(file),
            model,
            stages,
            legs: (0..3).map(|stage| Leg { stage, segment: 0 }).collect(),
            trace: None,
        }
        .run((0..20).map(|position| {
            let mut step = Step::default();
            step.push(&[0], position, &[0], 0);
            step
        }))
    }

    #[test]
    fn all_stages_work_at_once() {
        // It opens only while the three stages are inside steps 5, 4 and 3.
        let together = Arc::new(Barrier::new(3));
        let logits = run(move |stage, position| {
            if stage as u32 + position == 5 {
                together.wait();
            }
            Ok(())
        });
        assert_eq!(logits.unwrap().values, [19.0]);
    }

    #[test]
    fn a_lost_device_is_named_and_nothing_hangs() {
        for (lost, name) in ["card (card)", "card#2 (card)", "card#3 (card)"].into_iter().enumerate() {
            let error = run(
                move |stage, position| {
                    if (stage, position) == (lost, 7) { Err(Fault::Device("lost".into())) } else { Ok(()) }
                },
            );
            assert_eq!(error.unwrap_err().to_string(), format!("{name}: lost"));
        }
    }
}
