use std::path::Path;

use serde_json::{Value as Json, json};
use vkinfer_model::{Capacity, Model};
use vkinfer_plan::saved::SavedPlan;
use vkinfer_plan::{Explanation, PartKind, Placement, Planner, Request};

use crate::machine::Situation;
use crate::support::write_text_file;
use crate::{Error, Result};

/// Which device holds what, in how much memory, and how fast that should be. Displays as a table.
pub struct Plan {
    pub(crate) inner: vkinfer_plan::Plan,
    pub(crate) situation: Situation,
    explanation: Explanation,
    model: Model,
    title: String,
    stages: Vec<Stage>,
    /// Whether the host's part is larger than its free memory.
    paging: bool,
}

/// One opened device.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Stage {
    /// An id such as `vk0` or `cpu`, or a rig file's name, with `#2` and so on for repeats.
    pub device: String,
    /// What its driver calls it.
    pub name: String,
    /// Which copy of the model it belongs to. There is one, numbered 0.
    pub replica: usize,
    /// Its place in the pipeline.
    pub group: usize,
    /// How many layers' attention it holds.
    pub layers: usize,
    /// What it holds.
    pub parts: Vec<Part>,
    /// Whether it also multiplies for the host's layers in prefill.
    pub streams: bool,
    /// Everything that it allocates: weights, cache, scratch and its buffer in host memory.
    pub planned_bytes: u64,
    /// Counted at the allocation calls, once the model is loaded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allocated_bytes: Option<u64>,
}

/// One kind of piece from a range of layers.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Part {
    /// `mixer`, `ffn`, `experts` (a feed-forward that has them) or `head`.
    pub kind: &'static str,
    /// The first layer, and the one after the last. The head counts as one more layer.
    pub layers: [usize; 2],
    /// How much of each such piece it holds.
    pub share: f64,
}

/// Predicted tokens per second.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Prediction {
    /// For one answer.
    pub decode_tps: f64,
    /// For one prompt.
    pub prefill_tps: f64,
}

fn prediction(vkinfer_plan::Prediction { decode_tps, prefill_tps }: vkinfer_plan::Prediction) -> Prediction {
    Prediction { decode_tps, prefill_tps }
}

fn stages(plan: &vkinfer_plan::Plan) -> Vec<Stage> {
    let stage = |(group, stage): (usize, &vkinfer_plan::StagePlan)| {
        let parts = &stage.parts;
        let part = |part: &vkinfer_plan::Part| {
            let kind = match part.kind {
                PartKind::Mixer => "mixer",
                PartKind::FeedForward => "ffn",
                PartKind::Experts => "experts",
                PartKind::Head => "head",
            };
            Part { kind, layers: [part.layers.start, part.layers.end], share: 1.0 }
        };
        Stage {
            device: stage.device.id.clone(),
            name: stage.device.name.clone(),
            replica: 0,
            group,
            layers: parts.iter().filter(|part| part.kind == PartKind::Mixer).map(|part| part.layers.len()).sum(),
            parts: parts.iter().map(part).collect(),
            streams: stage.streams,
            planned_bytes: stage.bytes,
            allocated_bytes: None,
        }
    };
    plan.stages.iter().enumerate().map(stage).collect()
}

impl Plan {
    pub(crate) fn make(name: &Path, model: Model, mut situation: Situation) -> Result<Plan> {
        let attempt = |situation: &Situation| {
            let planner = Planner::new(&model, &situation.devices, &situation.request)?;
            planner.plan().map(|plan| (planner.explain(&plan), plan))
        };
        let mut planned = attempt(&situation);
        let paging = matches!(planned, Err(vkinfer_plan::Error::NoFit(_))) && situation.let_host_page(&model);
        if paging {
            planned = attempt(&situation).or(planned);
        }
        let (explanation, inner) = planned.map_err(Error::plan)?;
        let title = name.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Plan { stages: stages(&inner), inner, situation, explanation, model, title, paging })
    }

    pub(crate) fn capacity(&self) -> Capacity {
        self.inner.layout.capacity
    }

    pub(crate) fn set_allocated(&mut self, bytes: impl Iterator<Item = u64>) {
        self.stages.iter_mut().zip(bytes).for_each(|(stage, bytes)| stage.allocated_bytes = Some(bytes));
    }

    /// What someone who did not ask for the table should still be told.
    pub(crate) fn notes(&self) -> Vec<String> {
        let mut notes = self.situation.notes.clone();
        let host = self.inner.stages.iter().find(|stage| stage.device.is_host());
        let had_cards = self.situation.devices.iter().any(|device| !device.is_host());
        let Request { placement, host_experts, .. } = &self.situation.request;
        let is_on_route = host.is_some_and(|host| self.inner.layout.units_of(host.index).is_some());
        let is_chosen = matches!(placement, Placement::Auto) && (host_experts.is_none() || is_on_route);
        if let Some(host) = host.filter(|_| had_cards && is_chosen) {
            notes.push(format!(
                "the CPU runs layers {}, because the cards are full, or slower than it",
                host.holdings()
            ));
        }
        if self.situation.request.host_experts.is_some_and(|layers| layers > 0) && !self.model.has_experts() {
            notes.push("--n-cpu-moe does nothing, because the model has no experts".into());
        }
        if self.paging {
            notes.push(
                "the model is larger than the free memory, so it is read from the disk as it runs, slowly".into(),
            );
        }
        if self.context() > self.model.context {
            notes.push(format!(
                "the model was trained for a context of {}, and may answer badly beyond that",
                self.model.context
            ));
        }
        notes
    }

    /// Tokens in each sequence.
    pub fn context(&self) -> usize {
        self.capacity().context
    }

    /// Tokens in one pass.
    pub fn ubatch_size(&self) -> usize {
        self.capacity().rows
    }

    /// In order of first use.
    pub fn stages(&self) -> &[Stage] {
        &self.stages
    }

    /// Each card that the planner could choose from, used or not: its id, and the bytes that it may use.
    pub fn cards(&self) -> impl Iterator<Item = (&str, u64)> {
        self.situation
            .devices
            .iter()
            .filter(|device| !device.is_host())
            .map(|device| (device.id.as_str(), device.budget()))
    }

    /// Speeds for a prompt of `prompt_tokens` after `depth` cached ones.
    ///
    /// Loading measures no speeds where they would decide nothing, and this is then `None`.
    pub fn predict(&self, depth: usize, prompt_tokens: usize) -> Option<Prediction> {
        let request = Request { depth, prompt: prompt_tokens, ..self.situation.request.clone() };
        let planner =
            Planner::new(&self.model, &self.situation.devices, &request).ok().filter(|_| self.situation.has_speeds)?;
        Some(prediction(planner.predict(&self.inner.layout)))
    }

    /// The JSON object that `vkinfer plan --json` prints.
    pub fn to_json(&self) -> String {
        let Explanation { bottleneck, unused, by_memory, alternative, .. } = &self.explanation;
        let unused: Json =
            unused.iter().map(|(device, reason)| json!({"device": device.id, "reason": reason})).collect();
        let report = json!({
            "context": self.context(),
            "ubatch_size": self.ubatch_size(),
            "parallel": self.capacity().sequences,
            "kv": format!("{:?}", self.capacity().cache).to_lowercase(),
            "stages": self.stages,
            "predicted": self.predict(self.inner.depth, self.inner.prompt),
            "depth": self.inner.depth,
            "n_prompt": self.inner.prompt,
            "bottleneck": bottleneck,
            "unused": unused,
            "split_by_memory": by_memory.map(prediction),
            "alternative": alternative.as_ref().map(|(what, other)| json!({"placement": what, "predicted": prediction(*other)})),
            "notes": self.notes(),
        });
        format!("{report:#}")
    }

    /// A picture of each device's memory.
    pub fn to_svg(&self) -> String {
        self.inner.svg(&self.title, &self.explanation)
    }

    /// Writes a file for [`EngineBuilder::saved_plan`](crate::EngineBuilder::saved_plan).
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        write_text_file(path.as_ref(), &SavedPlan::of(&self.inner, &self.model).write().map_err(Error::plan)?)
    }
}

impl std::fmt::Display for Plan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.inner.table(&self.explanation, self.situation.has_speeds))?;
        self.notes().iter().try_for_each(|note| write!(f, "\n{:10}  {note}", "note"))
    }
}

impl std::fmt::Debug for Plan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Plan").field("capacity", &self.capacity()).field("stages", &self.stages).finish_non_exhaustive()
    }
}
