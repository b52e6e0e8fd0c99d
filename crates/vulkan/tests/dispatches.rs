//! Which kernels are chosen, for devices described as data.

use vkinfer_gguf::Format;
use vkinfer_model::program::{Blueprint, Program, Target, dispatch_count};
use vkinfer_model::synthetic::{Shape, Style};
use vkinfer_model::{Capacity, Heads};
use vkinfer_vulkan::Unordered;
use vkinfer_vulkan::kernels::{self, Bucket, Candidates, Family, Features, FragmentOrder, Job, Tuning};

const PASCAL: Features = Features {
    shared_memory: 48 << 10,
    max_threads: 1024,
    integer_dot: true,
    fast_integer_dot: true,
    fp16: true,
    full_subgroups: Some(32),
    ..Features::LEAST
};

fn program(format_of: impl Fn(&str) -> Format) -> Program {
    let heads = Heads { query: 32, kv: 8, size: 128 };
    let shape = Shape {
        layers: 4,
        hidden: 4096,
        feed_forward: 14336,
        heads,
        rope_dimensions: 128,
        ..Shape::awkward(Format::Q4_K)
    };
    let model = shape.outline(format_of).unwrap();
    Blueprint::new(&model, Capacity::new(512, 32768, 8), Target::device(1 << 30)).program(&[0..8, 8..9]).unwrap()
}

#[test]
fn a_layer_decodes_in_five_dispatches_and_one_for_each_further_format() {
    let tuning = Tuning::untimed(PASCAL, None).unwrap();
    for (others, expected) in [(&[][..], 5), (&["attn_v", "ffn_down"], 6), (&["attn_k"], 7)] {
        let program =
            program(|name| if others.iter().any(|other| name.contains(other)) { Format::Q6_K } else { Format::Q4_K });
        let ops = &program.segments[0].layers;
        assert_eq!(dispatch_count(&ops[..ops.len() / 4]) * 4, 4 * expected);
        for rows in 1..=8 {
            let dispatches = Bucket::holding(&program, &tuning, rows, false).dispatches(ops);
            assert_eq!(dispatches.len(), 1 + 4 * expected, "a range starts with one more");
            let mut matmuls = dispatches.iter().filter(|dispatch| dispatch.matrix_name.is_some());
            assert!(matmuls.all(|dispatch| dispatch.groups[1] == 1), "{rows} rows read the weights once");
        }
    }
}

#[test]
fn a_forced_family_is_used_wherever_it_has_a_kernel() {
    let (turing, program) = (Features { matrices: Some([16; 3]), ..PASCAL }, program(|_| Format::Q4_K));
    let modules = |family| {
        let needed = kernels::needed(&program, &Tuning::untimed(turing, Some(family)).unwrap());
        let mut modules: Vec<_> =
            needed.into_iter().map(|kernel| kernel.module).filter(|name| name.contains('.')).collect();
        modules.dedup();
        modules.join(" ")
    };
    assert_eq!(modules(Family::Fp32), "attend.fp32 attend.fused.lanes matmul.q4_k.fp32 matvec.q4_k.fp32");
    assert_eq!(modules(Family::Fp16), "attend.fp32 attend.fused.lanes matmul.q4_k.fp16 matvec.q4_k.int8");
    assert_eq!(modules(Family::Int8), "attend.fp32 attend.fused.lanes matmul.q4_k.int8 matvec.q4_k.int8");
    assert_eq!(modules(Family::Coopmat), "attend.coopmat attend.fused.lanes matmul.q4_k.coopmat matvec.q4_k.int8");
    assert!(Tuning::untimed(PASCAL, Some(Family::Coopmat)).unwrap_err().contains("VK_KHR_cooperative_matrix"));
}

#[test]
fn fp16_is_only_chosen_by_timing_and_emulated_int8_never() {
    let families = |features| {
        let mut families: Vec<_> =
            Candidates::of(&features, None).unwrap()[Job::Prefill].iter().map(|matmul| matmul.family()).collect();
        families
            .sort_by_key(|family| [Family::Int8, Family::Fp32, Family::Fp16].iter().position(|other| other == family));
        families.dedup();
        families
    };
    assert_eq!(families(PASCAL), [Family::Int8, Family::Fp32, Family::Fp16]);
    assert_eq!(families(Features { fast_integer_dot: false, ..PASCAL }), [Family::Fp32, Family::Fp16]);
    assert_eq!(families(Features::LEAST), [Family::Fp32]);
}

#[test]
fn no_family_dispatches_for_each_token_or_each_expert() {
    let tuning = Tuning::untimed(PASCAL, None).unwrap();
    for style in [Style::Qwen3, Style::Qwen35, Style::Gemma4, Style::GptOss] {
        let dispatches = |experts, rows| {
            let model = Shape { style, layers: 4, experts: Some((experts, 4)), ..Shape::awkward(Format::Q4_K) }
                .outline(|_| Format::Q4_K)
                .unwrap();
            let blueprint = Blueprint::new(&model, Capacity::new(512, 1024, 1), Target::device(1 << 30));
            let program = blueprint.program(&[0..8, 8..9]).unwrap();
            let (ops, bucket) = (&program.segments[0].layers, Bucket::holding(&program, &tuning, rows, false));
            assert!(
                rows > 1 || bucket.dispatches(ops).len() == 1 + dispatch_count(ops),
                "the planner counts otherwise"
            );
            bucket.dispatches(ops).len()
        };
        assert_eq!((dispatches(8, 1), dispatches(8, 64)), (dispatches(128, 1), dispatches(128, 512)), "{style:?}");
    }
}

#[test]
fn a_layer_with_experts_decodes_in_eight_dispatches() {
    for style in [Style::Qwen3, Style::GptOss] {
        let shape = Shape { style, layers: 4, experts: Some((32, 4)), ..Shape::awkward(Format::Q4_K) };
        let model = shape.outline(|_| Format::Q4_K).unwrap();
        let blueprint = Blueprint::new(&model, Capacity::new(512, 1024, 1), Target::device(1 << 30));
        let program = blueprint.program(&[0..8, 8..9]).unwrap();
        for features in [PASCAL, Features::LEAST] {
            let tuning = Tuning::untimed(features, None).unwrap();
            let dispatches = Bucket::holding(&program, &tuning, 1, false).dispatches(&program.segments[0].layers);
            assert_eq!(dispatches.len(), 1 + 4 * 8, "{style:?}");
        }
    }
}

#[test]
fn matrix_units_serve_from_two_tokens_once_their_order_is_known() {
    let program = program(|_| Format::Q4_K);
    let features = Features { matrices: Some([16; 3]), fragments: Some(FragmentOrder::NVIDIA), ..PASCAL };
    let tuning = Tuning::untimed(features, Some(Family::Coopmat)).unwrap();
    for rows in [2, 5, 16, 32, 33, 512] {
        let kernels = Bucket::holding(&program, &tuning, rows, false).kernels(&program.segments[0]);
        let mut multiplying = kernels.iter().filter(|kernel| kernel.module.contains('.')).peekable();
        assert!(
            multiplying.peek().is_some() && multiplying.all(|kernel| kernel.module.ends_with(".fragments")),
            "{rows}"
        );
    }
}

#[test]
fn grids_follow_the_compute_units() {
    let program = program(|_| Format::Q4_K);
    let groups = |compute_units| {
        let tuning = Tuning::untimed(Features { compute_units: Some(compute_units), ..PASCAL }, None).unwrap();
        let dispatches = Bucket::holding(&program, &tuning, 1, false).dispatches(&program.segments[0].layers);
        // Attention, and the down projection.
        [dispatches[2].groups, dispatches[5].groups]
    };
    assert_eq!(groups(16), [[1 + 4, 8, 1], [64, 1, 1]]);
    assert_eq!(groups(128), [[1 + 32, 8, 1], [128, 1, 2]]);
}

#[test]
fn a_slow_card_gets_its_matmuls_in_pieces() {
    let (program, usual) = (program(|_| Format::Q4_K), Tuning::untimed(PASCAL, None).unwrap());
    let work = |submit_work| {
        let tuning = Tuning { submit_work, ..usual.clone() };
        let dispatches = Bucket::holding(&program, &tuning, 512, false).dispatches(&program.segments[0].layers);
        Vec::from_iter(
            dispatches.iter().filter(|dispatch| dispatch.matrix_name.is_some()).map(|dispatch| dispatch.work),
        )
    };
    let (whole, cut) = (work(1 << 40), work(1 << 30));
    assert!(whole.len() == 16 && cut.iter().all(|&work| work <= 5 << 30));
    assert_eq!(whole.iter().sum::<u64>(), cut.iter().sum());
}

#[test]
fn fused_attention_shrinks_to_the_shared_memory() {
    let program = program(|_| Format::Q4_K);
    let threads = |shared_memory| {
        let tuning = Tuning::untimed(Features { shared_memory, ..PASCAL }, None).unwrap();
        Bucket::holding(&program, &tuning, 1, false).dispatches(&program.segments[0].layers)[2].kernel.constants[0]
    };
    assert_eq!([16 << 10, 32 << 10].map(threads), [128, 256]);
}

/// The names of the dispatches between one barrier and the next.
fn between_barriers(program: &Program, rows: usize) -> Vec<Vec<String>> {
    let (tuning, mut unordered, mut groups) =
        (Tuning::untimed(PASCAL, None).unwrap(), Unordered::default(), Vec::new());
    for dispatch in Bucket::holding(program, &tuning, rows, false).dispatches(&program.segments[0].layers) {
        if groups.is_empty() || unordered.conflicts_with(&dispatch.accesses()) {
            unordered.clear();
            groups.push(Vec::new());
        }
        unordered.add(&dispatch.accesses());
        groups.last_mut().unwrap().push(dispatch.matrix_name.unwrap_or(dispatch.kernel.module));
    }
    groups
}

#[test]
fn independent_dispatches_have_no_barrier_between_them() {
    // As in Q4_K_M, where the values' matrix cannot be joined to the others.
    let mixed = between_barriers(&program(|name| if name.contains("attn_v") { Format::Q6_K } else { Format::Q4_K }), 1);
    assert!(mixed.len() == 1 + 4 * 5 && mixed[1] == ["attn_q", "attn_v"], "{mixed:?}");

    let shape = Shape { style: Style::Qwen35, experts: Some((8, 2)), ..Shape::awkward(Format::Q8_0) };
    let model = shape.outline(|_| Format::Q8_0).unwrap();
    let blueprint = Blueprint::new(&model, Capacity::new(512, 512, 1), Target::device(1 << 30));
    let groups = between_barriers(&blueprint.program(std::slice::from_ref(&(1..2))).unwrap(), 512);
    assert!(
        groups.iter().any(|group| group == &["ffn_down", "quantize"]),
        "the router beside the dense part: {groups:?}"
    );
}
