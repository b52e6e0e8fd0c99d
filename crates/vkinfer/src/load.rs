//! From a builder's settings to a running engine.

use std::sync::Arc;

use vkinfer_gguf::Gguf;
use vkinfer_model::Model;
use vkinfer_plan::size::show;
use vkinfer_plan::{Placement, Planner, Request};

use crate::draft;
use crate::machine::Situation;
use crate::opening::{Opener, Refusal};
use crate::pipeline::Pipeline;
use crate::plan::Replica;
use crate::trace::Trace;
use crate::{Engine, EngineBuilder, Error, ErrorKind, ModelFile, Plan, Result};

/// After a driver refuses memory that it advertised, the device is offered this share of what was asked,
const RETREAT: f64 = 0.85;
/// up to this many times in all.
const MAX_RETREATS: usize = 12;

/// Opens plans of one model: the first, and those that follow the loss of a device.
pub(crate) struct Loader {
    pub file: Arc<Gguf>,
    pub model: Arc<Model>,
    pub trace: Option<Arc<Trace>>,
    pub settings: EngineBuilder,
    draft_file: Option<Arc<Gguf>>,
}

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
    let draft_file = settings.draft_model().map(|name| draft::open(name, &file, &settings.reporter)).transpose()?;
    let mut situation = settings.situation(&model, false)?.beside(&settings.neighbours);
    let (model, trace) = (Arc::new(model), settings.trace.then(|| Arc::new(Trace::new())));
    let loader = Loader { file: file.gguf.clone(), model, trace, settings: settings.clone(), draft_file };
    let place = |situation: &mut Situation| situation.place(&loader.model);
    let pipelines = loader.plan_and_open(&mut situation, place, |situation, plans| loader.open(situation, plans))?;
    let plan = Plan::of(&settings.model, &loader.model, situation, pipelines.iter().map(Pipeline::replica).collect())?;
    plan.notes().iter().for_each(|note| loader.note(note));
    Engine::start(loader, tokenizer, plan, pipelines)
}

impl Loader {
    pub fn note(&self, note: impl AsRef<str>) {
        self.settings.reporter.note(note);
    }

    /// Plans for the devices that are neither lost nor used by the surviving replicas, and opens what fits there.
    pub fn reopen(&self, old: &Plan, lost: Option<usize>, survivors: Vec<Replica>) -> Result<(Plan, Vec<Pipeline>)> {
        let (mut situation, capacity, is_alone) = (old.situation.clone(), old.capacity(), survivors.is_empty());
        lost.into_iter().for_each(|lost| (situation.devices[lost].memory, situation.devices[lost].reserve) = (0, 0));
        situation.request = Request {
            placement: Placement::Auto,
            replicas: None,
            context: Some(capacity.context),
            chunk: if is_alone { situation.request.chunk } else { Some(capacity.rows) },
            sequences: capacity.sequences,
            cache: capacity.cache,
            ..situation.request
        };
        let is_taken = |index| survivors.iter().flat_map(|own| own.plan.all_stages()).any(|stage| stage.index == index);
        // Beside replicas that work, one that leans on the processor would only take their cores.
        let is_free = |(index, device): &(usize, &vkinfer_plan::Device)| {
            device.memory > 0 && !is_taken(*index) && (is_alone || !device.is_host())
        };
        let free = Vec::from_iter(situation.devices.iter().enumerate().filter(is_free).map(|(index, _)| index));
        let place = |situation: &mut Situation| {
            let attempt =
                |request: &Request| Planner::new(&self.model, &situation.devices, request)?.replicas_on(&free);
            let smaller = Request { context: None, chunk: None, sequences: 1, ..situation.request.clone() };
            let planned =
                attempt(&situation.request).or_else(|error| if is_alone { attempt(&smaller) } else { Err(error) });
            let plans = planned.map_err(Error::plan)?;
            // Answers matter more than their speed.
            Ok(situation.with_drafts(&self.model, plans.clone()).unwrap_or(plans))
        };
        let opened = self.plan_and_open(&mut situation, place, |situation, plans| self.open(situation, plans));
        let pipelines = if is_alone { opened? } else { opened.unwrap_or_default() };
        let replicas = survivors.into_iter().chain(pipelines.iter().map(Pipeline::replica)).collect();
        Ok((Plan::of(&self.settings.model, &self.model, situation, replicas)?, pipelines))
    }

    /// Plans and opens, and plans again with less whenever a device refuses an allocation.
    fn plan_and_open<T>(
        &self,
        situation: &mut Situation,
        place: impl Fn(&mut Situation) -> Result<Vec<vkinfer_plan::Plan>>,
        open: impl Fn(&Situation, &[vkinfer_plan::Plan]) -> std::result::Result<T, Refusal>,
    ) -> Result<T> {
        let mut retreats = 0;
        loop {
            let plans = place(situation)?;
            let (index, fault) = match open(situation, &plans) {
                Ok(opened) => return Ok(opened),
                Err(refusal) => refusal,
            };
            let stages = plans.iter().flat_map(vkinfer_plan::Plan::all_stages).filter(|stage| stage.index == index);
            let (asked, device) = (stages.map(|stage| stage.bytes).sum(), &mut situation.devices[index]);
            let error = Error::fault(device, &fault);
            if error.kind() != ErrorKind::OutOfMemory || retreats == MAX_RETREATS {
                return Err(error);
            }
            retreats += 1;
            device.reserve = device.memory - (asked as f64 * RETREAT) as u64;
            self.note(format!(
                "{error}; planning again with {} there instead of {}",
                show(device.budget()),
                show(asked)
            ));
        }
    }

    fn open(&self, situation: &Situation, plans: &[vkinfer_plan::Plan]) -> std::result::Result<Vec<Pipeline>, Refusal> {
        let Loader { file, model, trace, settings, draft_file } = self;
        let opener =
            Opener { file, model, backends: &situation.backends, trace: trace.as_ref(), reporter: &settings.reporter };
        let mut pipelines = opener.open(&Vec::from_iter(plans))?;
        if let Some((file, model)) = draft_file.as_ref().zip(situation.draft.as_ref()) {
            let drafts = Opener { file, model, ..opener }
                .open(&Vec::from_iter(plans.iter().filter_map(|plan| plan.draft.as_deref())))?;
            pipelines
                .iter_mut()
                .filter(|pipeline| pipeline.plan.draft.is_some())
                .zip(drafts)
                .for_each(|(pipeline, draft)| pipeline.draft = Some(draft.into()));
        }
        Ok(pipelines)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use vkinfer_gguf::Format;
    use vkinfer_model::Fault;
    use vkinfer_model::synthetic::Shape;

    use super::*;

    const REALLY_FREE: u64 = 12 << 20;

    fn loader(settings: EngineBuilder) -> Loader {
        let (file, model) = Shape { layers: 8, ..Shape::awkward(Format::Q4_K) }.build(0).unwrap();
        let settings = settings.context(512).ubatch_size(8);
        Loader { file: file.into(), model: model.into(), trace: None, settings, draft_file: None }
    }

    fn situation(loader: &Loader, cards: &[&str]) -> Situation {
        let card = |name| format!("[[device]]\nname='{name}'\nmemory='1G'\nbandwidth_gbs=900\ntflops=9\nlink_gbs=1\n");
        let rig =
            format!("[host]\nmemory='4G'\nbandwidth_gbs=1\ntflops=1\n{}", String::from_iter(cards.iter().map(card)));
        Situation::described(vkinfer_plan::rig_file::parse(&rig).unwrap(), loader.settings.request().unwrap())
    }

    /// The plan that opens when the device named `card` refuses over `free` bytes.
    fn opened(loader: &Loader, cards: &[&str], free: u64) -> vkinfer_plan::Plan {
        let refusing = |_: &Situation, plans: &[vkinfer_plan::Plan]| {
            let overfull = plans[0].stages.iter().find(|stage| stage.device.id == "card" && stage.bytes > free);
            overfull
                .map_or(Ok(plans[0].clone()), |stage| Err((stage.index, Fault::OutOfMemory { doing: "allocating" })))
        };
        loader.plan_and_open(&mut situation(loader, cards), |own| own.place(&loader.model), refusing).unwrap()
    }

    #[test]
    fn a_member_that_refuses_an_allocation_gets_a_smaller_share() {
        let loader = loader(Engine::builder("model").split_mode(crate::SplitMode::Tensor));
        let bytes = |free| {
            let plan = opened(&loader, &["card", "other"], free);
            assert_eq!(plan.layout.groups.len(), 1);
            plan.stages.iter().find(|stage| stage.device.id == "card").unwrap().bytes
        };
        let even = bytes(u64::MAX);
        assert!(bytes(even - 1) < even);
    }

    #[test]
    fn a_refused_allocation_leads_to_a_smaller_plan_and_a_note() {
        let notes = Arc::new(Mutex::new(Vec::new()));
        let seen = notes.clone();
        let loader =
            loader(Engine::builder("model").on_progress(move |note| seen.lock().unwrap().push(format!("{note:?}"))));
        let place = |situation: &mut Situation| situation.place(&loader.model);

        let plan = opened(&loader, &["card"], REALLY_FREE);
        let card = plan.stages.iter().find(|stage| stage.device.id == "card").unwrap();
        assert!(!card.parts.is_empty() && card.bytes <= REALLY_FREE && plan.stages.len() == 2);
        assert!(notes.lock().unwrap()[0].contains("card (card): out of memory while allocating; planning again"));

        let lost = loader.plan_and_open(&mut situation(&loader, &["card"]), place, |_, _| {
            Err::<(), _>((0, Fault::Device("lost".into())))
        });
        assert_eq!(lost.unwrap_err().to_string(), "card (card): lost");
    }
}
