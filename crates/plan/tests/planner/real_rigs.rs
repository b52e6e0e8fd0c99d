//! Real machines and real models' shapes.

use vkinfer_gguf::Format;
use vkinfer_model::Model;
use vkinfer_model::synthetic::Shape;
use vkinfer_plan::{Device, DeviceKind, Objective, Placement, Planner, Request};

use crate::{ids, plan, qwen_7b, qwen_32b, read, rig, shape};

pub fn snowpiercer() -> Model {
    Shape { context: 65536, ..shape(50, 5120, 14336, (32, 8), 131072) }.outline(|_| Format::Q8_0).unwrap()
}

#[test]
fn a_slow_card_is_left_out_until_it_is_needed() {
    let (devices, request, small) = (rig("mi50-w7000"), Request::default(), qwen_7b());
    let alone = plan(&small, &devices, &request).unwrap();
    assert_eq!((ids(&alone), alone.layout.capacity.context), (vec!["Instinct MI50"], 32768));
    let explanation = Planner::new(&small, &devices, &request).unwrap().explain(std::slice::from_ref(&alone));
    assert!(explanation.unused[0].1.contains("times slower than Instinct MI50"), "{:?}", explanation.unused[0].1);
    assert!(explanation.by_memory.unwrap().decode_tps < 0.7 * alone.predicted.decode_tps);

    let large = plan(&qwen_32b(), &devices, &request).unwrap();
    assert_eq!(large.stages.len(), 3);
    for card in large.stages.iter().filter(|stage| !stage.device.is_host()) {
        assert!(card.device.budget() - card.bytes < 300 << 20, "{} has room for more", card.device.id);
    }
    assert!(large.stages.iter().any(|stage| stage.streams && stage.device.id == "Instinct MI50"));
}

#[test]
fn a_card_that_streams_is_not_counted_as_in_two_places() {
    let request = Request {
        placement: Placement::Layers(vec![48, 0, 16]),
        context: Some(1024),
        chunk: Some(128),
        ..Request::default()
    };
    let plan = plan(&qwen_32b(), &rig("mi50-w7000"), &request).unwrap();
    let one_chunk: f64 = plan.stages.iter().map(|stage| stage.prefill_seconds).sum();
    assert!(plan.stages[0].streams && (plan.predicted.prefill_tps * one_chunk / 128.0 - 1.0).abs() < 1e-6);
}

#[test]
fn twenty_gigabytes_fill_twenty_two() {
    let request = Request { context: Some(10240), ..Request::default() };
    let plan = plan(&qwen_32b(), &rig("pascal-trio"), &request).unwrap();
    assert!(plan.stages.len() == 3 && !ids(&plan).contains(&"cpu"), "{:?}", ids(&plan));
}

#[test]
fn predictions_follow_a_published_sweep() {
    let (model, devices, mut errors) = (snowpiercer(), rig("mi50x8"), [vec![], vec![]]);
    for line in read("rigs/mi50x8-sweep.csv").lines().skip(1) {
        let [cards, depth, prefill, decode] =
            line.split(',').map(|field| field.parse().unwrap()).collect::<Vec<f64>>()[..]
        else {
            panic!("{line}")
        };
        let placement = Placement::Cards { shares: Some(vec![1.0; cards as usize]), layers: None };
        let predicted = plan(&model, &devices, &Request { placement, depth: depth as usize, ..Request::default() })
            .unwrap()
            .predicted;
        errors[0].push((predicted.decode_tps / decode - 1.0).abs());
        errors[1].extend((cards == 1.0).then(|| (predicted.prefill_tps / prefill - 1.0).abs()));
    }
    let [decode, prefill] = errors.map(|errors| errors.iter().sum::<f64>() / errors.len() as f64);
    println!("mean error: decode {decode:.4}, prefill {prefill:.4}");
    assert!(decode < 0.04 && prefill < 0.04);
}

#[test]
fn each_objective_uses_eight_cards_in_its_own_way() {
    let (model, devices) = (snowpiercer(), rig("mi50x8"));
    let with = |objective| plan(&model, &devices, &Request { objective, prompt: 4096, ..Request::default() }).unwrap();
    let (latency, prefill) = (with(Objective::Latency), with(Objective::Prefill));
    assert_eq!(ids(&latency), ["Instinct MI50"]);
    assert!(prefill.predicted.prefill_tps >= 5.0 * latency.predicted.prefill_tps);
    assert_eq!(with(Objective::Context).layout.capacity.context, 65536);
    assert!(with(Objective::Throughput).stages.len() >= 8);
    let one_card = Request { objective: Objective::Prefill, one_card: true, ..Request::default() };
    assert_eq!(
        plan(&model, &devices, &one_card).unwrap().stages.iter().filter(|stage| !stage.device.is_host()).count(),
        1
    );
}

#[test]
fn an_integrated_gpu_is_no_card_and_its_memory_counts_once() {
    let mut devices = rig("mi50-w7000");
    devices[1] = Device { id: "iGPU".into(), kind: DeviceKind::Integrated, memory: 32 << 30, ..devices[1].clone() };
    assert_eq!(ids(&plan(&qwen_7b(), &devices, &Request::default()).unwrap()), ["Instinct MI50"]);
    devices[2].memory = 16 << 30;
    Device::share_host_memory(&mut devices);
    assert!(plan(&qwen_32b(), &devices[1..], &Request::default()).unwrap_err().contains("may use 15.5 GiB in all"));
    let halves = Request { placement: Placement::Layers(vec![32, 32]), ..Request::default() };
    for refusal in [plan(&qwen_32b(), &devices[1..], &halves), plan(&qwen_32b(), &devices[1..2], &Request::default())] {
        assert!(refusal.unwrap_err().contains("uses the host's memory"));
    }
}

#[test]
fn a_refusal_says_by_how_much_and_what_would_fit() {
    let cards = &rig("pascal-trio")[..3];
    let refusal = plan(&qwen_32b(), cards, &Request { context: Some(32768), ..Request::default() }).unwrap_err();
    assert!(refusal.contains("GiB more") && refusal.contains("adding cpu"), "{refusal}");
    let fits: usize = refusal.split("-c ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    let at = |context| plan(&qwen_32b(), cards, &Request { context: Some(context), ..Request::default() });
    assert!(at(fits).is_ok() && at(fits + 256).is_err());
}

#[test]
fn llama_cpps_flags_place_as_it_does() {
    let layers = |shares, layers| {
        let plan = plan(
            &qwen_7b(),
            &rig("pascal-trio"),
            &Request { placement: Placement::Cards { shares, layers }, ..Request::default() },
        );
        plan.unwrap().layout.route
    };
    assert_eq!(layers(Some(vec![3.0, 0.0, 1.0]), None), [(0, 0..42), (2, 42..57)]);
    assert_eq!(layers(Some(vec![1.0]), Some(20)), [(3, 0..16), (0, 16..57)]);
    assert_eq!(layers(None, Some(20))[0], (3, 0..16));
    assert_eq!(layers(None, Some(0)), [(3, 0..57)]);
}
