//! Opens the stages of plans, and joins them into pipelines.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use vkinfer_cpu::Helper;
use vkinfer_gguf::Gguf;
use vkinfer_model::program::{Content, Program, Target};
use vkinfer_model::tensor::{Tray, Trays};
use vkinfer_model::{Fault, Model};
use vkinfer_plan::{Plan, StagePlan};

use crate::Progress;
use crate::backend::{Backend, Extras, Opened, Order};
use crate::group::{Group, Member};
use crate::pipeline::{OpenStage, Pipeline};
use crate::progress::Reporter;
use crate::trace::Trace;

/// Which of the planner's devices failed to open, and how.
pub(crate) type Refusal = (usize, Fault);

#[derive(Clone, Copy)]
pub(crate) struct Opener<'a> {
    pub file: &'a Arc<Gguf>,
    pub model: &'a Arc<Model>,
    pub backends: &'a [Backend],
    pub trace: Option<&'a Arc<Trace>>,
    pub reporter: &'a Reporter,
}

struct Task<'a> {
    stage: &'a StagePlan,
    order: Order,
    program: Program,
    trays: Option<Trays>,
}

impl Opener<'_> {
    fn tasks<'p>(&self, plan: &'p Plan) -> Result<Vec<Task<'p>>, Refusal> {
        let (mut tasks, tray) = (Vec::<Task>::new(), || Tray::new(plan.layout.capacity.rows * self.model.hidden));
        for stage in &plan.stages {
            let (order, refusal) = (Order::of(&plan.layout, stage), |fault| (stage.index, fault));
            let fellow =
                tasks.last().filter(|last| last.stage.place == stage.place).and_then(|last| last.trays.as_ref());
            let trays =
                |_| Ok(Trays { input: fellow.map_or_else(tray, |trays| Ok(trays.input.clone()))?, output: tray()? });
            let trays = stage.share.map(trays).transpose().map_err(refusal)?;
            tasks.push(Task {
                stage,
                program: order.program(self.model, stage.device.target).map_err(refusal)?,
                order,
                trays,
            });
        }
        Ok(tasks)
    }

    /// Opens every stage on a thread of its own, so that cards on slow links load side by side.
    pub fn open(&self, plans: &[&Plan]) -> Result<Vec<Pipeline>, Refusal> {
        let tasks = plans.iter().map(|plan| self.tasks(plan)).collect::<Result<Vec<_>, _>>()?;
        let is_uploaded = |task: &&Task| task.stage.device.target != Target::Host && task.stage.device.rank == 0;
        let buffers = tasks.iter().flatten().filter(is_uploaded).flat_map(|task| &task.program.buffers);
        let uploaded = buffers.filter(|buffer| !matches!(buffer.content, Content::Cache | Content::Scratch));
        let (total, done) = (uploaded.map(|buffer| buffer.bytes).sum(), AtomicU64::new(0));
        let progress =
            |bytes| self.reporter.0(Progress::Load { done: done.fetch_add(bytes, Ordering::Relaxed) + bytes, total });
        let open = |Task { stage, order, program, trays }: &Task| {
            let extras = Extras { trace: self.trace.is_some(), progress: &progress, trays: trays.as_ref() };
            let opened = self.backends[stage.index].fulfil(
                (self.file, self.model),
                (order, program.clone()),
                extras,
                self.reporter,
            );
            opened.map_err(|fault| (stage.index, fault))
        };
        let opened = std::thread::scope(|scope| {
            let threads = Vec::from_iter(tasks.iter().flatten().map(|task| scope.spawn(|| open(task))));
            let outcomes = threads
                .into_iter()
                .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            outcomes.collect::<Result<Vec<_>, _>>()
        });
        let mut opened = opened?.into_iter();
        let join =
            |(plan, tasks): (&&Plan, _)| self.join(plan, tasks, opened.by_ref().take(plan.stages.len()).collect());
        plans.iter().zip(tasks).map(join).collect()
    }

    fn join(&self, plan: &Plan, tasks: Vec<Task>, opened: Vec<Opened>) -> Result<Pipeline, Refusal> {
        let streamer = opened.iter().zip(&plan.stages).find(|(_, stage)| stage.streams);
        let helper = streamer
            .and_then(|(opened, stage)| opened.multiplier(self.file, &stage.device.id))
            .zip(plan.layout.streaming);
        let finish = |(opened, stage): (Opened, &StagePlan)| {
            let helper =
                helper.clone().map(|(multiplier, streaming)| Helper { multiplier, from_rows: streaming.from_rows });
            OpenStage::new(stage, opened.into_stage(helper), self.trace)
        };
        let stages = opened.into_iter().zip(&plan.stages).map(finish).collect();
        let mut pipeline = Pipeline::new(self.file.clone(), self.model.clone(), plan.clone(), stages);
        let member = |(stage, task): (usize, Task)| Some(Member { stage, program: task.program, trays: task.trays? });
        let mut members = tasks.into_iter().enumerate().filter_map(member).peekable();
        while let Some(first) = members.peek().map(|member| member.stage) {
            let StagePlan { place, ranges, index, .. } = &plan.stages[first];
            let own = std::iter::from_fn(|| members.next_if(|member| plan.stages[member.stage].place == *place));
            let group = Group::new(self.file, self.model, ranges[0].clone(), own.collect());
            pipeline.groups.insert(first, group.map_err(|fault| (*index, fault))?);
        }
        Ok(pipeline)
    }
}

#[cfg(test)]
mod tests {
    use vkinfer_cpu::Reference;
    use vkinfer_cpu::conformance::{EXACT_TOLERANCE, INT8_TOLERANCE};
    use vkinfer_gguf::Format;
    use vkinfer_model::synthetic::{Shape, Style};
    use vkinfer_model::{Heads, Step};
    use vkinfer_plan::{Grouping, Placement, Planner, Request, rig_file};

    use super::*;

    /// The fixtures are too narrow for blocks to be shared out.
    #[test]
    fn groups_that_cut_between_blocks_match_the_reference_and_hold_no_weight_twice() {
        let host = rig_file::parse("[host]\nmemory='9G'\nbandwidth_gbs=1\ntflops=1").unwrap();
        let styles = [Style::Llama, Style::Qwen35, Style::Gemma4, Style::GptOss];
        let formats = [(Format::Q4_K, INT8_TOLERANCE), (Format::Q4_0, INT8_TOLERANCE), (Format::F32, EXACT_TOLERANCE)];
        for (seed, (style, (format, tolerance))) in
            (0..).zip(styles.into_iter().flat_map(|style| formats.map(|own| (style, own))))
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
            let (file, model, members) = (&Arc::new(file), &Arc::new(model), rng.usize(2..5));
            let placement =
                Placement::Cards { shares: Some((0..members).map(|_| 1.0 + rng.f64()).collect()), layers: None };
            let request = Request { placement, grouping: Grouping::Always, context: Some(64), ..Request::default() };
            let plan = Planner::new(model, &vec![host[0].clone(); members], &request).unwrap().plan().unwrap();
            let held: u64 = plan.stages.iter().map(StagePlan::weight_bytes).sum();
            assert!((1.0..1.05).contains(&(held as f64 / model.weight_bytes() as f64)), "{style:?} {format}");

            let backends = &vec![Backend::Cpu { threads: 1 }; members];
            let pipelines =
                Opener { file, model, backends, trace: None, reporter: &Reporter::default() }.open(&[&plan]).unwrap();
            let mut step = Step::default();
            step.push(&[3, 1, 4, 1, 5], 0, &[0], 5);
            let input = model.embed(file, &mut step);
            let expected = Reference::new(file, model).run(0..model.unit_count(), &step, &input);
            let found = pipelines[0].run(step).values;
            let size = |values: &mut dyn Iterator<Item = f32>| {
                values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
            };
            let error =
                size(&mut found.iter().zip(&expected).map(|(a, b)| a - b)) / size(&mut expected.iter().copied());
            assert!(found.len() == expected.len() && error < tolerance, "{style:?} {format}: {error}");
        }
    }
}
