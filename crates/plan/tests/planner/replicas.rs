//! Several copies of a model against one pipeline.

use vkinfer_model::Model;
use vkinfer_plan::{Device, Objective, Plan, Planner, Request};

use crate::{ids, qwen_7b, qwen_32b, rig};

fn busy() -> Request {
    Request { objective: Objective::Throughput, sequences: 4, context: Some(2048), ..Request::default() }
}

fn replicas(model: &Model, devices: &[Device], request: &Request) -> Vec<Plan> {
    Planner::new(model, devices, request).unwrap().replicas().unwrap()
}

fn total(plans: &[Plan]) -> f64 {
    plans.iter().map(|plan| plan.loaded_tps).sum()
}

#[test]
fn a_model_that_fits_each_card_is_copied_and_one_that_does_not_is_split() {
    let copies = replicas(&qwen_7b(), &rig("pascal-trio"), &busy());
    assert_eq!(Vec::from_iter(copies.iter().map(ids)), [["GTX 1070"], ["P104-100"], ["P106-100"]]);
    let pipeline = replicas(&qwen_7b(), &rig("pascal-trio"), &Request { replicas: Some(1), ..busy() });
    assert!(pipeline.len() == 1 && total(&pipeline) < total(&copies));

    let split = replicas(&qwen_32b(), &rig("pascal-trio")[..3], &busy());
    assert!(split.len() == 1 && split[0].stages.len() == 3);
}

#[test]
fn only_throughput_makes_copies_unasked() {
    let (model, devices, request) =
        (qwen_7b(), rig("mi50x8-rated"), Request { objective: Objective::Prefill, ..busy() });
    assert_eq!(replicas(&model, &devices, &request).len(), 1);
    assert_eq!(replicas(&model, &devices, &Request { replicas: Some(3), ..request.clone() }).len(), 3);
    let too_many = Request { replicas: Some(10), ..request };
    let refusal = Planner::new(&model, &devices, &too_many).unwrap().replicas().unwrap_err();
    assert!(refusal.to_string().contains("cannot hold 10 replicas"));
}

#[test]
fn a_card_more_never_lowers_throughput_and_none_is_in_two_copies() {
    let (all, model) = ([rig("pascal-trio"), rig("mi50-w7000")].concat(), qwen_7b());
    let (hosts, cards): (Vec<_>, Vec<_>) = all.into_iter().partition(Device::is_host);
    let mut before = 0.0;
    for count in 1..=cards.len() {
        let plans = replicas(&model, &[&cards[..count], &hosts[..1]].concat(), &busy());
        let used = Vec::from_iter(plans.iter().flat_map(ids));
        assert!((1..used.len()).all(|index| !used[..index].contains(&used[index])), "{used:?}");
        assert!(total(&plans) >= before, "{used:?}");
        before = total(&plans);
    }
}
