//! Products' inputs: their form, and who prepares them.

use vkinfer_gguf::Format;
use vkinfer_model::layout::ROUTE_WORDS;
use vkinfer_model::program::{Absorb, BufferId, Modulate, Op, Origin};

use super::{Bucket, Dispatch, Family, Job, Kernel, Matmul, Matvec, pushed, words};

#[derive(Clone, Copy)]
pub(super) enum Multiplier {
    Matvec(Matvec),
    Matmul(Matmul),
}

/// Prepared activations, and how the products that read them work.
#[derive(Clone, Copy)]
pub(super) struct Input {
    pub buffer: BufferId,
    /// The family whose form they have.
    pub family: Family,
    pub job: Job,
    pub multiplier: Multiplier,
    /// The weights and the epsilon of a norm that the readers must finish.
    pub deferred_norm: Option<(BufferId, f32)>,
}

impl Input {
    /// Where it is written, and for which family.
    pub fn form(self) -> (BufferId, Family) {
        (self.buffer, self.family)
    }
}

impl Bucket<'_> {
    fn is_fused(self) -> bool {
        self.is_small() && self.tuning.fuses_norms
    }

    /// What `producer` must make for the products at the start of `rest`.
    pub(super) fn input(self, producer: &Op, rest: &[Op]) -> Input {
        let (tuning, scratch) = (self.tuning, self.program.scratch);
        let formats =
            || rest.iter().map_while(|op| if let Op::Product(op) = op { Some(op.matrix.format()) } else { None });
        let (any_float, any_wide) =
            (formats().any(Format::is_float), formats().any(|format| matches!(format, Format::F32 | Format::BF16)));
        let job = match (self.route, self.rows) {
            _ if any_float && !self.is_small() => Job::FloatPrefill,
            (Some(_), _) if !self.is_small() => Job::ExpertPrefill,
            (None, _) if !self.is_small() => Job::Prefill,
            (Some(_), 1) => Job::ExpertDecode,
            (Some(_), _) => Job::ExpertBatch,
            (None, 1) => Job::Decode,
            (None, 2..=4) => Job::SmallBatch,
            (None, _) => Job::LargeBatch,
        };
        let (multiplier, family) = if self.is_small() {
            let matvec = match tuning.matvec(job) {
                Matvec::Fragments { .. } if any_float => Matvec::Lanes(tuning.features.lanes_for_fragments(true)),
                matvec => matvec,
            };
            let family = match matvec {
                _ if any_float => Family::Fp32,
                Matvec::Lanes(lanes) => lanes.family,
                Matvec::Fragments { .. } => Family::Int8,
            };
            (Multiplier::Matvec(matvec), family)
        } else {
            match tuning.matmul(job) {
                Matmul::Matvec => {
                    (Multiplier::Matvec(Matvec::Lanes(tuning.features.lanes_for_fragments(true))), Family::Fp32)
                }
                matmul if any_wide && matmul.family() == Family::Coopmat => {
                    (Multiplier::Matmul(tuning.features.fp32_matmul()), Family::Fp32)
                }
                matmul => (Multiplier::Matmul(matmul), matmul.family()),
            }
        };
        match (producer, scratch.normalized) {
            (Op::Normalize(op), Some(buffer)) if self.is_fused() => {
                Input { buffer, family, job, multiplier, deferred_norm: Some((op.weight, op.epsilon)) }
            }
            _ => Input { buffer: scratch.prepared, family, job, multiplier, deferred_norm: None },
        }
    }

    /// The next input, if `ops` start with one that prepares its share of that itself.
    pub(super) fn emitted(self, ops: &[Op]) -> Option<Input> {
        let is_product = |op: &Op| matches!(op, Op::Product(_));
        let next = (1..ops.len()).find(|&index| !is_product(&ops[index]))?;
        let is_able = self.is_fused() && (self.rows == 1 || !matches!(ops[0], Op::Route(_)));
        (is_able && ops[0].prepares(&ops[next])).then(|| self.input(&ops[next], &ops[next + 1..]))
    }

    /// For `Normalize` and `Prepare`.
    pub(super) fn prepare(self, op: &Op, input: Input) -> Dispatch {
        let (scratch, hidden) = (self.program.scratch, self.program.hidden);
        match *op {
            Op::Normalize(ref op) => {
                let norm = if input.deferred_norm.is_some() { 1 } else { 2 };
                let pick_stride = if self.route.is_some() { ROUTE_WORDS } else { self.picked.into() };
                let push = pushed([hidden / 4, pick_stride], [op.epsilon]);
                self.preparing("prepare", &[norm], hidden, input.form(), &[scratch.residual, op.weight], &push)
            }
            Op::Prepare { from, width, .. } => {
                let (source, stride) = match from {
                    Origin::Wide => (scratch.wide, width),
                    Origin::Residual => (scratch.residual, width),
                    Origin::Embedding => (self.extras(), self.program.extras_width),
                };
                self.preparing(
                    "prepare",
                    &[0],
                    width,
                    input.form(),
                    &[source, self.count()],
                    &words([stride / 4, 0, 0]),
                )
            }
            _ => unreachable!("{} prepares nothing by itself", op.name()),
        }
    }

    fn extras(self) -> BufferId {
        self.program.scratch.extras.unwrap_or(self.count())
    }

    pub(super) fn modulate(self, op: &Modulate, output: Input) -> Dispatch {
        let scratch = self.program.scratch;
        let (extras_stride, extras_column) = op.extras.map_or((0, 0), |column| (self.program.extras_width, column));
        let push = pushed([op.size / 4, op.stride, op.column, extras_stride / 4, extras_column / 4], [op.epsilon]);
        let buffers = [scratch.side, scratch.wide, op.weight, self.extras()];
        self.preparing("modulate", &[op.activation as usize], op.width, output.form(), &buffers, &push)
    }

    /// `used` is 0 unless it follows experts.
    pub(super) fn absorb(self, op: &Absorb, used: usize, emitted: Option<Input>) -> Dispatch {
        let (scratch, unread) = (self.program.scratch, self.count());
        let output = emitted.map_or((scratch.prepared, Family::Fp32), Input::form);
        let next_norm = emitted.and_then(|next| next.deferred_norm).map(|(weights, _)| weights);
        let [constants, routes, next_norm] =
            [op.constants, scratch.routes, next_norm].map(|buffer| buffer.unwrap_or(unread));
        let place = |place: Option<usize>| place.map_or(u32::MAX as usize, |floats| floats / 4);
        let [wide, side, sum] = op.norms.map(place);
        let shape =
            [used, op.has_side.into(), wide, side, sum, place(op.factor), emitted.is_some().into(), op.replaces.into()];
        let buffers = [scratch.wide, scratch.side, scratch.residual, constants, routes, next_norm];
        let dispatch = self.preparing(
            "absorb",
            &[],
            self.program.hidden,
            output,
            &buffers,
            &pushed(shape, [op.epsilon, op.scale]),
        );
        // It changes the residual in place, so a token's values cannot be shared out among workgroups.
        Dispatch { groups: [1, self.rows as u32, 1], ..dispatch }
    }

    /// Any kernel built on `lib/prepare.glsl`. `own` are its further constants.
    pub(super) fn preparing(
        self,
        module: &str,
        own: &[usize],
        width: usize,
        (output, family): (BufferId, Family),
        buffers: &[BufferId],
        push: &[u32],
    ) -> Dispatch {
        let threads = self.tuning.small_threads();
        let groups_per_row = (self.tuning.busy_groups / self.tokens()).clamp(1, (width / 4).div_ceil(threads));
        Dispatch::new(
            Kernel::new(module, [&[threads, family.form()], own].concat()),
            [&[self.count(), output], buffers].concat(),
            [&words([width / 4, self.pitch()]), push].concat(),
            [groups_per_row, self.tokens(), 1],
            self.tokens() * width,
        )
    }
}
