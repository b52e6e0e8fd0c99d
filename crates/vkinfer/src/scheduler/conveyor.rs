//! A thread for each station of a pipeline, so that all work at once. Passes keep their order at every station.

use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

use crate::pipeline::{Pass, Pipeline};

pub(super) struct Conveyor {
    first: Option<Sender<Pass>>,
    threads: Vec<JoinHandle<()>>,
}

impl Conveyor {
    pub fn start(
        pipeline: &Arc<Pipeline>,
        deliver: impl Fn(Pass) + Clone + Send + 'static,
    ) -> std::io::Result<Conveyor> {
        let mut conveyor = Conveyor { first: None, threads: Vec::new() };
        for station in (0..pipeline.stations()).rev() {
            let ((sender, inbox), pipeline, deliver) = (channel(), pipeline.clone(), deliver.clone());
            let next: Option<Sender<Pass>> = conveyor.first.replace(sender);
            let work = move || {
                for mut pass in inbox {
                    pipeline.carry(station, &mut pass);
                    match &next {
                        Some(next) => _ = next.send(pass),
                        None => deliver(pass),
                    }
                }
            };
            conveyor.threads.push(std::thread::Builder::new().name(format!("vkinfer-stage{station}")).spawn(work)?);
        }
        Ok(conveyor)
    }

    pub fn send(&self, pass: Pass) {
        // The stations outlive this sender.
        if let Some(first) = &self.first {
            _ = first.send(pass);
        }
    }
}

impl Drop for Conveyor {
    fn drop(&mut self) {
        self.first = None;
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, Mutex};

    use vkinfer_gguf::Format;
    use vkinfer_model::synthetic::Shape;
    use vkinfer_model::{Fault, Shortlist, Span, Stage, Step};
    use vkinfer_plan::{Placement, Planner, Request, rig_file};

    use super::*;
    use crate::pipeline::OpenStage;

    /// Calls a function with each step's position.
    struct Scripted<F>(F);

    impl<F: FnMut(u32) -> Result<(), Fault> + Send> Stage for Scripted<F> {
        fn run(&mut self, _: usize, step: &Step, values: &mut Vec<f32>) -> Result<Vec<Shortlist>, Fault> {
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

    /// Sends 20 steps through three stages.
    fn run(script: impl Fn(usize, u32) -> Result<(), Fault> + Clone + Send + 'static) -> Vec<Pass> {
        let rig = "[host]\nmemory='1G'\nbandwidth_gbs=1\ntflops=1\n[[device]]\nname='card'\ncount=3\nmemory='1G'\nbandwidth_gbs=1\ntflops=1\nlink_gbs=1";
        let (file, model) = Shape { layers: 3, ..Shape::awkward(Format::F32) }.build(0).unwrap();
        let request = Request { placement: Placement::Layers(vec![1; 3]), context: Some(64), ..Request::default() };
        let plan = Planner::new(&model, &rig_file::parse(rig).unwrap(), &request).unwrap().plan().unwrap();
        let stage = |(index, plan)| {
            let script = script.clone();
            OpenStage::new(plan, Arc::new(Mutex::new(Scripted(move |position| script(index, position)))), None)
        };
        let stages = plan.stages.iter().enumerate().map(stage).collect();
        let (pipeline, (sender, passes)) =
            (Arc::new(Pipeline::new(file.into(), model.into(), plan, stages)), channel());
        let conveyor = Conveyor::start(&pipeline, move |pass| sender.send(pass).unwrap()).unwrap();
        for position in 0..20 {
            let mut step = Step::default();
            step.push(&[0], position, &[0], 0);
            conveyor.send(pipeline.begin(step));
        }
        passes.iter().take(20).collect()
    }

    #[test]
    fn all_stages_work_at_once_and_passes_keep_their_order() {
        // It opens only while the three stages are inside steps 5, 4 and 3.
        let together = Arc::new(Barrier::new(3));
        let passes = run(move |stage, position| {
            if stage as u32 + position == 5 {
                together.wait();
            }
            Ok(())
        });
        assert!(passes.iter().map(|pass| pass.values[0] as u32).eq(0..20));
    }

    #[test]
    fn a_lost_device_is_named_and_nothing_hangs() {
        for (lost, name) in ["card (card)", "card#2 (card)", "card#3 (card)"].into_iter().enumerate() {
            let passes = run(move |stage, position| {
                assert!(stage != lost || position <= 7);
                if (stage, position) == (lost, 7) { Err(Fault::Device("lost".into())) } else { Ok(()) }
            });
            for failure in passes[7..].iter().map(|pass| pass.failure.as_ref().unwrap()) {
                assert_eq!((failure.error.to_string(), failure.lost), (format!("{name}: lost"), Some(lost)));
            }
        }
    }
}
