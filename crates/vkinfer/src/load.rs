//! From a builder's settings to a running engine.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use vkinfer_cpu::Helper;
use vkinfer_gguf::Gguf;
use vkinfer_model::program::{Content, Program, Target};
use vkinfer_model::{Fault, Model};
use vkinfer_plan::StagePlan;
use vkinfer_plan::size::show;

use crate::backend::{Backend, Opened};
use crate::machine::Situation;
use crate::pipeline::{Leg, OpenStage, Pipeline};
use crate::progress::Reporter;
use crate::trace::Trace;
use crate::{Engine, EngineBuilder, Error, ErrorKind, ModelFile, Plan, Progress, Result};

/// After a driver refuses memory that it advertised, the device is offered this share of what was asked,
const RETREAT: f64 = 0.85;
/// up to this many times in all.
const MAX_RETREATS: usize = 12;

/// Which stage failed to open, and how.
type Failure = (usize, Fault);

pub(crate) fn load(settings: &EngineBuilder) -> Result<Engine> {
    if settings.rig.is_some() {
        return Err(Error::invalid("a rig file describes another machine, so it can be planned for but not run"));
    }
    settings.request()?;
    let file = ModelFile::with_weights(&settings.model, &*settings.reporter.0)?;
    let (model, mut tokenizer) = (file.model()?, file.tokenizer()?);
    if let Some(source) = &settings.chat_template {
        vkinfer_text::Template::new(source).map_err(Error::invalid)?;
        tokenizer.template = Some(source.clone());
    }
    if tokenizer.text_token_count() > model.vocabulary {
        let (tokens, rows) = (tokenizer.token_count(), model.vocabulary);
        return Err(Error::bad_file(
            &file.name,
            format_args!("it has {tokens} tokens, but embeddings for only {rows}"),
        ));
    }
    let situation = settings.situation(&model, false)?;
    let open = |plan: &Plan, programs| open_stages(plan, &model, programs, &file.gguf, settings);
    let (mut plan, stages) = plan_and_open(settings, &model, situation, open)?;
    plan.notes().iter().for_each(|note| settings.reporter.note(note));
    plan.set_allocated(stages.iter().map(|open| open.lock().allocated_bytes()));
    let (legs, trace) = (legs(&plan.inner), settings.trace.then(Trace::new));
    Engine::start(Pipeline { file: file.gguf.clone(), model, stages, legs, trace }, Arc::new(tokenizer), plan)
}

fn legs(plan: &vkinfer_plan::Plan) -> Vec<Leg> {
    let stages = plan.stages.iter().enumerate();
    let mut legs: Vec<_> =
        stages.flat_map(|(stage, own)| (0..own.ranges.len()).map(move |segment| Leg { stage, segment })).collect();
    legs.sort_by_key(|leg| plan.stages[leg.stage].ranges[leg.segment].start);
    legs
}

/// Plans and opens, and plans again with less whenever a device refuses an allocation.
fn plan_and_open<T>(
    settings: &EngineBuilder,
    model: &Model,
    mut situation: Situation,
    mut open: impl FnMut(&Plan, Vec<Program>) -> std::result::Result<T, Failure>,
) -> Result<(Plan, T)> {
    let mut retreats = 0;
    loop {
        let plan = Plan::make(&settings.model, model.clone(), situation)?;
        let (layout, stages) = (&plan.inner.layout, &plan.inner.stages);
        let program =
            |stage: &StagePlan| layout.blueprint(model, &plan.situation.devices, stage.index).program(&stage.ranges);
        let programs = stages.iter().map(program).collect::<std::result::Result<_, _>>();
        let (stage, fault) = match open(&plan, programs.map_err(|error| Error::new(ErrorKind::OutOfMemory, error))?) {
            Ok(opened) => return Ok((plan, opened)),
            Err(failure) => failure,
        };
        let (asked, error) = (stages[stage].bytes, Error::fault(&stages[stage].device, &fault));
        if error.kind() != ErrorKind::OutOfMemory || retreats == MAX_RETREATS {
            return Err(error);
        }
        retreats += 1;
        situation = plan.situation;
        let device = &mut situation.devices[stages[stage].index];
        device.reserve = device.memory - (asked as f64 * RETREAT) as u64;
        settings.reporter.note(format!(
            "{error}; planning again with {} there instead of {}",
            show(device.budget()),
            show(asked)
        ));
    }
}

/// Opens every stage on a thread of its own, so that cards on slow links load side by side.
fn open_stages(
    plan: &Plan,
    model: &Model,
    programs: Vec<Program>,
    file: &Arc<Gguf>,
    settings: &EngineBuilder,
) -> std::result::Result<Vec<OpenStage>, Failure> {
    let (stages, Reporter(report)) = (&plan.inner.stages, &settings.reporter);
    let on_cards = programs.iter().zip(stages).filter(|(_, stage)| stage.device.target != Target::Host);
    let uploaded = on_cards
        .flat_map(|(program, _)| &program.buffers)
        .filter(|buffer| !matches!(buffer.content, Content::Cache | Content::Scratch));
    let (total, done) = (uploaded.map(|buffer| buffer.bytes).sum(), AtomicU64::new(0));
    let progress = |bytes| report(Progress::Load { done: done.fetch_add(bytes, Ordering::Relaxed) + bytes, total });
    let opened: Vec<_> = std::thread::scope(|scope| {
        let start = |(stage, program): (usize, _)| {
            let StagePlan { index, ranges, .. } = &stages[stage];
            let (mut backend, progress) = (plan.situation.backends[*index].clone(), &progress);
            let blueprint = plan.inner.layout.blueprint(model, &plan.situation.devices, *index);
            scope.spawn(move || {
                if let Backend::Vulkan(card) = &mut backend {
                    card.prove(blueprint, ranges, &settings.reporter)?;
                }
                backend.open(file, program, settings.trace, progress)
            })
        };
        let threads: Vec<_> = programs.into_iter().enumerate().map(start).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    });
    let numbered = opened.into_iter().enumerate().map(|(index, opened)| opened.map_err(|fault| (index, fault)));
    let opened: Vec<Opened> = numbered.collect::<std::result::Result<_, _>>()?;

    let streamer = opened.iter().zip(stages).find(|(_, stage)| stage.streams);
    let helper =
        streamer.and_then(|(opened, stage)| opened.multiplier(file, &stage.device.id)).zip(plan.inner.layout.streaming);
    let finish = |(opened, stage): (Opened, &StagePlan)| {
        let helper =
            helper.clone().map(|(multiplier, streaming)| Helper { multiplier, from_rows: streaming.from_rows });
        OpenStage { device: stage.device.clone(), stage: opened.into_stage(helper) }
    };
    Ok(opened.into_iter().zip(stages).map(finish).collect())
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use vkinfer_gguf::Format;
    use vkinfer_model::synthetic::Shape;

    use super::*;

    #[test]
    fn a_refused_allocation_leads_to_a_smaller_plan_and_a_note() {
        const REALLY_FREE: u64 = 12 << 20;
        let rig = "[host]\nmemory='4G'\nbandwidth_gbs=1\ntflops=1\n[[device]]\nname='card'\nmemory='1G'\nbandwidth_gbs=900\ntflops=9\nlink_gbs=1";
        let notes = Arc::new(Mutex::new(Vec::new()));
        let seen = notes.clone();
        let settings = Engine::builder("model")
            .context(512)
            .ubatch_size(8)
            .on_progress(move |note| seen.lock().unwrap().push(format!("{note:?}")));
        let situation =
            || Situation::described(vkinfer_plan::rig_file::parse(rig).unwrap(), settings.request().unwrap());
        let (_, model) = Shape { layers: 8, ..Shape::awkward(Format::Q4_K) }.build(0).unwrap();

        let refusing = |plan: &Plan, programs: Vec<Program>| {
            let overfull = programs
                .iter()
                .zip(plan.stages())
                .position(|(program, stage)| stage.device == "card" && program.bytes() > REALLY_FREE);
            overfull.map_or(Ok(()), |stage| Err((stage, Fault::OutOfMemory { doing: "allocating" })))
        };
        let (plan, ()) = plan_and_open(&settings, &model, situation(), refusing).unwrap();
        let card = plan.stages().iter().find(|stage| stage.device == "card").unwrap();
        assert!(card.layers > 0 && card.planned_bytes <= REALLY_FREE && plan.stages().len() == 2);
        assert!(notes.lock().unwrap()[0].contains("card (card): out of memory while allocating; planning again"));

        let lost =
            plan_and_open(&settings, &model, situation(), |_, _| Err::<(), _>((0, Fault::Device("lost".into()))));
        assert_eq!(lost.unwrap_err().to_string(), "card (card): lost");
    }
}
