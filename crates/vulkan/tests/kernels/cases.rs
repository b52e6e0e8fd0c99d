//! The list of cases.

use std::sync::Arc;

use vkinfer_cpu::conformance::{CAPACITY, FORMAT_PASSES, PASSES, Pass};
use vkinfer_gguf::Format;
use vkinfer_model::synthetic::{Shape, Style};
use vkinfer_model::{CacheFormat, Capacity, Heads, KvType};
use vkinfer_vulkan::Card;
use vkinfer_vulkan::kernels::{self, Family, Features, Job, Tuning};

use crate::arithmetic::*;
use crate::setup::{FEW_PASSES, check, probed, usual, variant};
use crate::stage::*;
use crate::state::*;

/// The orders of elements that are emulated, with their subgroups of 32 and 64.
const EMULATED: [&str; 4] = ["nvidia", "rdna3-64", "nvidia-7", "rdna3-32"];

#[derive(Clone)]
pub struct Case {
    pub name: String,
    pub family: Family,
    pub emulated: Option<&'static str>,
    pub test: Arc<dyn Fn(&Card) + Send + Sync>,
}

#[derive(Default)]
struct Cases {
    all: Vec<Case>,
    /// The orders that the cases from here on take in turn. With none they run on the card as it is.
    emulated: &'static [&'static str],
}

impl Cases {
    fn add(&mut self, name: String, family: Family, test: impl Fn(&Card) + Send + Sync + 'static) {
        let emulated = self.emulated.iter().cycle().nth(self.all.len()).copied();
        let kind = emulated.map_or(family.to_string(), |order| format!("emulated::{order}"));
        self.all.push(Case { name: format!("{name}::{kind}"), family, emulated, test: Arc::new(test) });
    }

    /// Takes the variants in turn.
    fn conform(&mut self, name: &str, family: Family, shape: Shape, capacity: Capacity, passes: &'static [Pass]) {
        let number = self.all.iter().filter(|case| case.family == family).count();
        self.add(name.into(), family, move |card| {
            drop(check(card, &shape, variant(card, family, number), (capacity, card.target()), passes))
        });
    }

    fn candidates(&mut self, family: Family, jobs: &[Job]) {
        for &job in jobs {
            self.add(format!("candidates::{job:?}"), family, move |card| every_candidate_matches(card, job, family));
        }
    }

    fn matmuls(&mut self, family: Family) {
        let decodes = matches!(family, Family::Fp32 | Family::Int8);
        let has_floats = |format| family == Family::Fp32 || (family, format) == (Family::Coopmat, Format::F16);
        let passes = &FEW_PASSES[..if decodes { 3 } else { 1 + usize::from(family == Family::Coopmat) }];
        for format in Format::ALL.into_iter().filter(|&format| !format.is_float() || has_floats(format)) {
            let passes = &FORMAT_PASSES[..passes.len()];
            self.add(format!("format::{format}"), family, move |card| a_format_matches(card, format, family, passes));
        }
        // Only `fp32` has every feature. The others have what their own matmuls do for experts.
        for (name, shape) in
            Shape::features(Format::Q8_0).into_iter().filter(|(_, shape)| family == Family::Fp32 || shape.biases)
        {
            self.conform(&name.replace(',', "").replace(' ', "_"), family, shape, CAPACITY, passes);
        }
        self.conform("a_large_codebook", family, Shape::awkward(Format::IQ1_S), CAPACITY, &FEW_PASSES[..1]);
        // Long enough to give each slice several spans.
        let long = Shape { layers: 2, hidden: 1120, ..Shape::awkward(Format::Q4_1) };
        let sizes: &[Pass] = if decodes { &PASSES } else { &[[100, 28], [21, 30]] };
        self.conform("every_batch_size", family, long, Capacity { rows: 128, ..CAPACITY }, sizes);
        for (name, second_format) in [("mixed_formats", Format::Q8_0), ("floats_beside_quants", Format::BF16)] {
            self.conform(
                name,
                family,
                Shape { layers: 2, second_format, ..Shape::awkward(Format::Q4_0) },
                CAPACITY,
                passes,
            );
        }
        self.add("sums_do_not_overflow".into(), family, move |card| sums_do_not_overflow(card, family));
    }

    fn attention(&mut self, family: Family) {
        let qwen = Shape { style: Style::Qwen3, biases: true, rope_dimensions: 10, ..Shape::awkward(Format::F16) };
        self.conform("biases_head_norms_and_partial_rotation", family, qwen, CAPACITY, &FEW_PASSES);
        for (query, kv, size) in
            [(2, 2, 8), (7, 1, 80), (3, 1, 96), (8, 2, 128), (17, 1, 64), (4, 1, 256), (10, 1, 512)]
        {
            let shape =
                Shape { heads: Heads { query, kv, size }, rope_dimensions: size, ..Shape::awkward(Format::F16) };
            for cache in [CacheFormat::F16, CacheFormat::Q8_0].into_iter().take(1 + usize::from(size % 32 == 0)) {
                let name = format!("heads::{query}_over_{kv}_of_{size}::{cache}");
                self.conform(
                    &name,
                    family,
                    shape.clone(),
                    Capacity { cache, ..CAPACITY },
                    &[[1, 0], [70, 0], [21, 46], [1, 0], [11, 2]],
                );
            }
        }
        let states = [
            (Style::Qwen3, 96, CacheFormat::Q4_0),
            (Style::GptOss, 64, CacheFormat { keys: KvType::Q8_0, values: KvType::Q4_0 }),
            (Style::Llama, 128, CacheFormat { keys: KvType::Q4_0, values: KvType::F16 }),
            (Style::Qwen35, 32, CacheFormat { keys: KvType::F16, values: KvType::Q8_0 }),
        ];
        for (style, size, cache) in states {
            let test = move |card: &Card| state_moves_between_cpu_and_card(card, family, style, size, cache);
            self.add(format!("state::{style:?}::{cache}"), family, test);
        }
        let windowed = Shape { style: Style::GptOss, ..Shape::awkward(Format::F16) };
        self.conform(
            "round_a_ring",
            family,
            windowed,
            Capacity::new(70, 900, 2),
            &[[67, 3], [70, 0], [69, 1], [1, 1], [50, 20], [70, 0], [1, 0], [70, 0], [1, 1], [15, 1]],
        );
        let deep = Capacity::new(1100, 1200, 2);
        self.conform("many_parts", family, Shape::awkward(Format::F16), deep, &[[1090, 10], [1, 0], [1, 1], [8, 8]]);
    }
}

/// Compiling every case in every family takes a software driver a quarter of an hour. So a routine run gives each case
/// one family, in turn. Only what most cards run most of the time is always tested.
pub fn is_routine(all: &[Case], name: &str) -> bool {
    fn subject(name: &str) -> &str {
        name.split_once("::emulated").or(name.rsplit_once("::")).map_or(name, |(subject, _)| subject)
    }
    const ALWAYS: [&str; 5] =
        ["format::Q4_0:", "format::Q4_K::int8", "every_batch_size::int8", "candidates::Decode::int8", "sums_do_not"];
    let siblings = Vec::from_iter(all.iter().enumerate().filter(|(_, case)| subject(&case.name) == subject(name)));
    siblings[siblings[0].0 % siblings.len()].1.name == name || ALWAYS.iter().any(|start| name.starts_with(start))
}

pub fn cases() -> Vec<Case> {
    let mut cases = Cases::default();
    Family::ALL.into_iter().for_each(|family| cases.matmuls(family));
    [Family::Fp32, Family::Coopmat].into_iter().for_each(|family| cases.attention(family));
    let (batches, prefills) =
        ([Job::SmallBatch, Job::LargeBatch, Job::ExpertBatch], [Job::Prefill, Job::ExpertPrefill]);
    cases.candidates(Family::Fp32, &Job::ALL);
    cases.candidates(Family::Int8, &[&[Job::Decode, Job::ExpertDecode], &batches[..], &prefills].concat());
    cases.candidates(Family::Fp16, &prefills);
    let prefills = [&prefills[..], &[Job::FloatPrefill, Job::PrefillAttention]].concat();
    cases.candidates(Family::Coopmat, &prefills);
    cases.emulated = &EMULATED;
    cases.matmuls(Family::Coopmat);
    cases.attention(Family::Coopmat);
    for order in EMULATED[..2].chunks(1) {
        cases.emulated = order;
        cases.candidates(Family::Coopmat, &[&batches[..], &prefills, &[Job::BatchAttention]].concat());
        cases.candidates(Family::Fp32, &[Job::ShortAttention, Job::DeepAttention]);
    }
    cases.emulated = &[];
    cases.add("the_probe_finds_every_order".into(), Family::Fp16, |card| {
        for order in [32, 64].into_iter().flat_map(kernels::FragmentOrder::known) {
            assert_eq!(probed(card.clone().emulating(&order.to_string()).unwrap()).features.fragments, Some(order));
        }
    });
    cases.add("mixed_jobs".into(), Family::Int8, jobs_of_different_families_follow_one_another);
    let plain = |tuning: fn(&Card) -> Tuning| {
        move |card: &Card| {
            drop(check(card, &Shape::awkward(Format::Q5_0), tuning(card), (CAPACITY, card.target()), &FEW_PASSES))
        }
    };
    cases.add(
        "a_submit_for_each_dispatch".into(),
        Family::Fp32,
        plain(|card| Tuning { submit_work: 1, ..variant(card, Family::Fp32, 0) }),
    );
    cases.add("the_last_resort".into(), Family::Fp32, plain(|card| usual(card).plainest()));
    cases.add("the_least_device".into(), Family::Fp32, plain(|_| Tuning::untimed(Features::LEAST, None).unwrap()));
    for size in [8, 72, 128] {
        let shape = Shape {
            style: Style::Qwen35,
            heads: Heads { query: 6, kv: 2, size },
            rope_dimensions: 8,
            ..Shape::awkward(Format::F16)
        };
        cases.conform(
            &format!("delta_net_of_{size}"),
            Family::Fp32,
            shape,
            CAPACITY,
            &[[1, 0], [2, 1], [21, 46], [1, 1]],
        );
    }
    let many = Shape { style: Style::Qwen3, experts: Some((300, 9)), feed_forward: 20, ..Shape::awkward(Format::F16) };
    cases.conform("more_experts_than_threads", Family::Fp32, many, CAPACITY, &[[1, 0], [30, 0], [21, 46]]);
    let others = [
        ("matrices_larger_than_a_binding", matrices_larger_than_a_binding as fn(&Card)),
        ("an_output_layer_of_more_than_128_mib", an_output_layer_of_more_than_128_mib),
        ("each_row_gets_what_it_wants", each_row_gets_what_it_wants),
        ("batches_submitted_ahead_give_the_same_results", batches_submitted_ahead_give_the_same_results),
        ("checkpoints_keep_the_state_after_their_rows", checkpoints_keep_the_state_after_their_rows),
        ("a_rank_submits_once_and_is_never_left_waiting", a_rank_submits_once_and_is_never_left_waiting),
        ("peers_get_the_bits_that_the_host_would", crate::peers::peers_get_the_bits_that_the_host_would),
        ("a_matrix_streams_in_several_pieces", a_matrix_streams_in_several_pieces),
        ("split_sums_repeat_exactly", split_sums_repeat_exactly),
        ("a_deep_token_has_its_variant", a_deep_token_has_its_variant),
        ("decoding_only_replays", decoding_only_replays),
        ("batches_beyond_the_plan_are_refused", batches_beyond_the_plan_are_refused),
    ];
    others.into_iter().for_each(|(name, test)| cases.add(name.into(), Family::Fp32, test));
    cases.all
}
