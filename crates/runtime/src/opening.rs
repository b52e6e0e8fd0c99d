//! Opens the stages of plans, and joins them into pipelines.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use vkinfer_common::Reporter;
use vkinfer_cpu::Offload;
use vkinfer_devices::{OpenOptions, Opened, Situation};
use vkinfer_gguf::Gguf;
use vkinfer_model::program::{Program, Target};
use vkinfer_model::{Fault, Model};
use vkinfer_plan::{Plan, StagePlan};

use crate::all_reduce::AllReduce;
use crate::group::Group;
use crate::open_stage::OpenStage;
use crate::order::Order;
use crate::pipeline::Pipeline;
use crate::ranks::RemoteStage;
use crate::trace::Trace;

/// Which of the planner's devices failed to open, and how.
pub(crate) type Refusal = (usize, Fault);

#[derive(Clone, Copy)]
pub(crate) struct Opener<'a> {
    pub file: &'a Arc<Gguf>,
    pub model: &'a Arc<Model>,
    pub situation: &'a Situation,
    pub trace: Option<&'a Arc<Trace>>,
    pub reporter: &'a Reporter,
}

/// A stage that is to be opened.
struct Task<'a> {
    stage: &'a StagePlan,
    order: Order,
    program: Program,
}

impl Opener<'_> {
    /// Opens every stage on a thread of its own, so that cards on slow links load side by side.
    pub fn open(&self, plans: &[&Plan]) -> Result<Vec<Pipeline>, Refusal> {
        let (tasks, groups): (Vec<_>, Vec<_>) = plans.iter().map(|plan| self.tasks(plan)).collect::<Result<_, _>>()?;
        let is_uploaded = |task: &&Task| task.stage.device.target != Target::Host && task.stage.device.rank == 0;
        let buffers = tasks.iter().flatten().filter(is_uploaded).flat_map(|task| &task.program.buffers);
        let total = buffers.filter(|buffer| buffer.content.is_constant()).map(|buffer| buffer.bytes).sum();
        let done = AtomicU64::new(0);
        let progress = &|bytes| self.reporter.loaded(done.fetch_add(bytes, Ordering::Relaxed) + bytes, total);
        let opened = std::thread::scope(|scope| {
            let open = |task: &Task| Fault::catching(|| self.open_stage(task, progress));
            let threads =
                Vec::from_iter(tasks.iter().flatten().map(|task| (task.stage.index, scope.spawn(move || open(task)))));
            let join = |(index, thread): (usize, std::thread::ScopedJoinHandle<Result<Opened, Fault>>)| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map_err(|fault| (index, fault))
            };
            threads.into_iter().map(join).collect::<Result<Vec<_>, _>>()
        });
        let mut opened = opened?.into_iter();
        let join =
            |(plan, groups): (&&Plan, _)| self.join(plan, opened.by_ref().take(plan.stages.len()).collect(), groups);
        plans.iter().zip(groups).map(join).collect()
    }

    /// With the plan's tensor-parallel groups.
    fn tasks<'p>(&self, plan: &'p Plan) -> Result<(Vec<Task<'p>>, Vec<Group>), Refusal> {
        let (model, mut tasks, mut groups) = (&**self.model, Vec::new(), Vec::new());
        for stages in plan.stages.chunk_by(|a, b| a.share.is_some() && a.place == b.place) {
            let (first, refusal) = (tasks.len(), |fault| (stages[0].index, fault));
            for stage in stages {
                let order = Order::of(&plan.layout, stage);
                let program = order.program(model, stage.device.target).map_err(|fault| (stage.index, fault))?;
                tasks.push(Task { stage, order, program });
            }
            if stages[0].share.is_some() {
                let blocks = stages[0].ranges[0].clone();
                let planes = (blocks.end < model.block_count()).then(|| model.planes(blocks.end));
                let all_reduce = AllReduce::new(self.file, model, blocks);
                let vocabularies = Vec::from_iter(tasks[first..].iter().map(|task| task.program.vocabulary));
                let cpu_ranks = stages.iter().filter(|stage| stage.device.is_host()).count();
                groups.push(
                    Group::new(first..tasks.len(), all_reduce, planes, &vocabularies, cpu_ranks).map_err(refusal)?,
                );
            }
        }
        Ok((tasks, groups))
    }

    fn open_stage(&self, task: &Task, progress: &(dyn Fn(u64) + Sync)) -> Result<Opened, Fault> {
        let StagePlan { device, index, bytes, .. } = task.stage;
        tracing::debug!(device = device.id, bytes, "opening");
        let Some(backend) = self.situation.backends.get(*index) else {
            let place = self.situation.devices[..*index].iter().filter(|other| other.rank == device.rank).count();
            let stage = RemoteStage::open((self.file, self.model), (device.rank, place), &task.order)?;
            return Ok(Opened::Other(Arc::new(Mutex::new(stage))));
        };
        let backend = backend.tested(task.order.blueprint(self.model, device.target), &task.program, self.reporter)?;
        let options = OpenOptions { trace: self.trace.is_some(), progress: Some(progress) };
        backend.open(self.file, task.program.clone(), options)
    }

    fn join(&self, plan: &Plan, opened: Vec<Opened>, groups: Vec<Group>) -> Result<Pipeline, Refusal> {
        for group in &groups {
            let ranks = Vec::from_iter(plan.stages[group.stages.clone()].iter().map(|stage| stage.index));
            if self.situation.peer_groups.contains(&ranks) && self.model.has_plain_branches() {
                Opened::connect(&opened[group.stages.clone()]).map_err(|fault| (ranks[0], fault))?;
            }
        }
        let streamer = opened.iter().zip(&plan.stages).find(|(_, stage)| stage.streams);
        let offload = streamer.and_then(|(opened, _)| opened.matmul_offload(self.file)).zip(plan.layout.streaming);
        let finish = |(opened, stage): (Opened, &StagePlan)| {
            let offload = offload.clone().map(|(card, streaming)| Offload { card, from_rows: streaming.from_rows });
            OpenStage::new(&stage.device, opened.into_stage(offload), self.trace)
        };
        let stages = opened.into_iter().zip(&plan.stages).map(finish).collect();
        Ok(Pipeline::new(self.file.clone(), self.model.clone(), plan.clone(), stages, groups))
    }
}

#[cfg(test)]
mod tests {
    use vkinfer_cpu::Reference;
    use vkinfer_cpu::conformance::{EXACT_TOLERANCE, INT8_TOLERANCE};
    use vkinfer_devices::Backend;
    use vkinfer_gguf::Format;
    use vkinfer_model::synthetic::{Shape, Style};
    use vkinfer_model::{Batch, Heads, Logits, Wanted};
    use vkinfer_plan::{Grouping, Placement, Planner, Request, rig_file};

    use super::*;

    /// The fixtures are too narrow for blocks to be shared out.
    #[test]
    fn groups_that_cut_between_blocks_match_the_reference_and_hold_no_weight_twice() {
        let host = rig_file::parse("[host]\nmemory='9G'\nbandwidth_gbs=1\ntflops=1").unwrap();
        let styles = [Style::Llama, Style::Qwen35, Style::Gemma4, Style::GptOss, Style::Parallel];
        let formats = [(Format::Q4_K, INT8_TOLERANCE), (Format::Q4_0, INT8_TOLERANCE), (Format::F32, EXACT_TOLERANCE)];
        for (seed, (style, (format, tolerance))) in
            (0..).zip(styles.into_iter().flat_map(|style| formats.map(|format| (style, format))))
        {
            let (mut rng, heads) = (fastrand::Rng::with_seed(seed), Heads { query: 8, kv: 4, size: 128 });
            let experts = (style != Style::Llama && format.is_float()).then_some((4, 2));
            let shape = Shape {
                style,
                experts,
                heads,
                layers: 3,
                hidden: 256,
                feed_forward: 768,
                rope_dimensions: 128,
                ..Shape::awkward(format)
            };
            let (file, model) = Shape { biases: style == Style::GptOss, ..shape }.build(seed).unwrap();
            let (file, model, ranks) = (&Arc::new(file), &Arc::new(model), rng.usize(2..5));
            let placement =
                Placement::Cards { shares: Some((0..ranks).map(|_| 1.0 + rng.f64()).collect()), layers: None };
            let request = Request { placement, grouping: Grouping::Always, context: Some(64), ..Request::default() };
            let plan = Planner::new(model, &vec![host[0].clone(); ranks], &request).unwrap().plan().unwrap();
            let held: u64 = plan.stages.iter().map(StagePlan::weight_bytes).sum();
            assert!((1.0..1.05).contains(&(held as f64 / model.weight_bytes() as f64)), "{style:?} {format}");

            let situation = &mut Situation::described(Vec::new(), request);
            situation.backends = vec![Backend::Cpu { threads: 1 }; ranks];
            let pipelines =
                Opener { file, model, situation, trace: None, reporter: &Reporter::default() }.open(&[&plan]).unwrap();
            let mut batch = Batch::default();
            batch.push(&[3, 1, 4, 1, 5], 0, &[0]);
            batch.request(5, Wanted::AllLogits);
            let input = model.embed(file, &mut batch);
            let expected = Reference::new(file, model).run(0..model.block_count(), &batch, &input);
            let mut pass = pipelines[0].begin(batch);
            pipelines[0].carry(0..1, &mut pass);
            let found = Vec::from_iter(pass.logits.into_iter().flat_map(Logits::into_values));
            let size = |values: &mut dyn Iterator<Item = f32>| {
                values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
            };
            let error =
                size(&mut found.iter().zip(&expected).map(|(a, b)| a - b)) / size(&mut expected.iter().copied());
            assert!(found.len() == expected.len() && error < tolerance, "{style:?} {format}: {error}");
        }
    }
}
