use std::sync::Barrier;

use parking_lot::Mutex;
use vkinfer_gguf::Format;
use vkinfer_model::synthetic::Shape;
use vkinfer_model::{Batch, Fault, Output, Span, Stage, StateLocation, Ticket};
use vkinfer_plan::{Placement, Planner, Request, rig_file};

use super::*;
use crate::open_stage::OpenStage;
use crate::pipeline::Blame;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Call {
    Prepare,
    Submit,
    Wait,
}

/// Is told the stage, the call and the batch's position.
type Script = Arc<dyn Fn(usize, Call, u32) -> Result<(), Fault> + Send + Sync>;

/// Gives the batch's position as its activations.
struct Scripted {
    index: usize,
    frames: usize,
    script: Script,
    output: [f32; 1],
}

impl Stage for Scripted {
    fn frames(&self) -> usize {
        self.frames
    }

    fn prepare(&mut self, _: usize, batch: &Arc<Batch>) {
        (self.script)(self.index, Call::Prepare, batch.rows[0].position).unwrap();
    }

    fn submit(&mut self, _: usize, batch: &Arc<Batch>, _: &[f32]) -> Result<Ticket, Fault> {
        let position = batch.rows[0].position;
        (self.script)(self.index, Call::Submit, position).map(|()| Ticket(position.into()))
    }

    fn wait(&mut self, ticket: Ticket) -> Result<Output<'_>, Fault> {
        self.output = [ticket.0 as f32];
        (self.script)(self.index, Call::Wait, ticket.0 as u32)?;
        Ok(Output { activations: &self.output, logits: Vec::new() })
    }

    fn save_state(&mut self, _: &StateLocation) -> Result<Vec<u8>, Fault> {
        unreachable!("a pipeline saves nothing")
    }

    fn restore_state(&mut self, _: &StateLocation, _: &[u8]) -> Result<(), Fault> {
        unreachable!("a pipeline restores nothing")
    }

    fn allocated_bytes(&self) -> u64 {
        0
    }

    fn take_spans(&mut self) -> Vec<Span> {
        Vec::new()
    }
}

/// Two cards and the CPU, with a layer each. The second card also multiplies for the CPU.
fn pipeline(
    frames: usize,
    script: impl Fn(usize, Call, u32) -> Result<(), Fault> + Send + Sync + 'static,
) -> Arc<Pipeline> {
    let host = "[host]\nmemory='1G'\nbandwidth_gbs=1\ntflops=1";
    let rig = format!("{host}\n[[device]]\nname='card'\ncount=2\nmemory='1G'\nbandwidth_gbs=1\ntflops=1\nlink_gbs=1");
    let (file, model) = Shape { layers: 3, ..Shape::awkward(Format::F32) }.build(0).unwrap();
    let request = Request { placement: Placement::Layers(vec![1; 3]), context: Some(64), ..Request::default() };
    let mut plan = Planner::new(&model, &rig_file::parse(&rig).unwrap(), &request).unwrap().plan().unwrap();
    plan.stages.iter_mut().enumerate().for_each(|(index, stage)| stage.streams = index == 1);
    let script: Script = Arc::new(script);
    let stages = plan.stages.iter().enumerate().map(|(index, stage)| {
        let scripted = Scripted { index, frames, script: script.clone(), output: [0.0] };
        OpenStage::new(&stage.device, Arc::new(Mutex::new(scripted)), None)
    });
    let stages = stages.collect();
    Arc::new(Pipeline::new(file.into(), model.into(), plan, stages, Vec::new()))
}

fn begin(pipeline: &Pipeline, position: usize) -> Finished {
    let mut batch = Batch::default();
    batch.push(&[0], position, &[0]);
    pipeline.begin(batch)
}

/// Sends 20 batches, which have all been pushed before the first starts.
fn run(pipeline: &Arc<Pipeline>) -> Vec<Finished> {
    let (queue, (sender, finished)) = (InFlightQueue::start(pipeline).unwrap(), channel());
    let first_stage = pipeline.stages[0].hold();
    for position in 0..20 {
        let sender = sender.clone();
        queue.push((begin(pipeline, position), Box::new(move |pass| sender.send(pass).unwrap())));
    }
    drop(first_stage);
    finished.iter().take(20).collect()
}

#[test]
fn all_stages_work_at_once_and_batches_keep_their_order() {
    for frames in [1, 2] {
        // It opens only while the three stages are inside batches 5, 4 and 3.
        let together = Barrier::new(3);
        let finished = run(&pipeline(frames, move |stage, call, position| {
            if call == Call::Wait && stage as u32 + position == 5 {
                together.wait();
            }
            Ok(())
        }));
        assert!(finished.iter().map(|pass| pass.activations[0] as u32).eq(0..20));
    }
}

fn logged(frames: usize) -> (Arc<Pipeline>, Receiver<(usize, Call, u32)>) {
    let (log, calls) = channel();
    let script = move |stage, call, position| {
        log.send((stage, call, position)).unwrap();
        Ok(())
    };
    (pipeline(frames, script), calls)
}

#[test]
fn a_card_has_its_next_batch_before_it_is_waited_for() {
    let (pipeline, calls) = logged(2);
    run(&pipeline);
    let calls = calls.try_iter().filter(|&(stage, ..)| stage == 0).map(|(_, call, position)| (call, position));
    let steady = (1..20).flat_map(|position| [(Call::Submit, position), (Call::Wait, position - 1)]);
    assert!(calls.eq([(Call::Submit, 0)].into_iter().chain(steady).chain([(Call::Wait, 19)])));
}

#[test]
fn the_next_stage_is_prepared_while_a_lone_batch_runs() {
    use Call::{Prepare, Submit, Wait};
    let (pipeline, calls) = logged(2);
    pipeline.carry(0..3, &mut begin(&pipeline, 0));
    let expected = [(0, Submit), (1, Prepare), (0, Wait), (1, Submit), (2, Prepare), (1, Wait), (2, Submit), (2, Wait)];
    assert_eq!(Vec::from_iter(calls.try_iter().map(|(stage, call, _)| (stage, call))), expected);
}

/// The message and the blame after a stage has failed in batch 7. It is never waited for again.
fn failing(failed: usize, frames: usize, fault: fn() -> Fault) -> (String, Blame) {
    let pipeline =
        pipeline(frames, move |stage, call, position| match (stage == failed && call == Call::Wait, position) {
            (true, 7) => Err(fault()),
            (true, 8..) => std::process::abort(),
            _ => Ok(()),
        });
    let (finished, failure) = (run(&pipeline), pipeline.failure().get().unwrap());
    assert!(finished[7..].iter().all(|pass| pass.failure.as_ref() == Some(&failure.error)));
    (failure.error.to_string(), failure.blame)
}

#[test]
fn a_lost_device_is_named_and_nothing_hangs() {
    for (lost, name) in ["card (card)", "card#2 (card)", "cpu (cpu)"].into_iter().enumerate() {
        for frames in [1, 2] {
            assert_eq!(
                failing(lost, frames, || Fault::Device("lost".into())),
                (format!("{name}: lost"), Blame::Lost(lost))
            );
        }
    }
}

#[test]
fn the_card_that_multiplies_for_the_cpu_is_blamed_only_for_its_own_faults() {
    let (message, blame) = failing(2, 1, || panic!("an index is out of range"));
    assert!(message.starts_with("cpu") && message.ends_with("internal error: an index is out of range"), "{message}");
    assert_eq!(blame, Blame::NoDevice);
    let offloaded = failing(2, 1, || Fault::Offload(Fault::Device("lost".into()).into()));
    assert_eq!(offloaded, ("card#2 (card): lost".into(), Blame::Lost(1)));
}

#[test]
fn a_card_that_runs_out_of_memory_is_kept() {
    assert!(matches!(failing(0, 2, || Fault::OutOfMemory("submitting work".into())).1, Blame::ShortOfMemory(0)));
}
