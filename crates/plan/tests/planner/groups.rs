//! Tensor-parallel groups, and homes for drafts.

use vkinfer_gguf::Format;
use vkinfer_model::program::Target;
use vkinfer_plan::saved::SavedPlan;
use vkinfer_plan::{Device, Grouping, Planner, Request};

use crate::real_rigs::snowpiercer;
use crate::{ids, plan, qwen_7b, qwen_32b, read, rig, shape};

fn free() -> Request {
    Request { grouping: Grouping::IfFaster, context: Some(4096), ..Request::default() }
}

fn mi50s(exchange_us: f64) -> Vec<Device> {
    let mut devices = rig("mi50x8-rated");
    devices.iter_mut().for_each(|device| device.speeds.exchange_us = Some(exchange_us));
    devices
}

#[test]
fn eight_cards_form_a_group_up_to_the_break_even_and_no_further() {
    let (model, request) = (snowpiercer(), free());
    let stages = |exchange_us| plan(&model, &mi50s(exchange_us), &request).unwrap().stages.len();
    assert_eq!([stages(60.0), stages(300.0)], [8, 1]);
    for devices in [mi50s(60.0), mi50s(300.0)] {
        let planner = Planner::new(&model, &devices, &request).unwrap();
        let break_even = planner.explain(&planner.replicas().unwrap()).groups.unwrap().break_even_us.unwrap();
        assert_eq!([stages(break_even - 1.0), stages(break_even + 1.0)], [8, 1], "{break_even}");
    }
}

#[test]
fn groups_never_slow_an_answer_and_slow_links_rule_them_out() {
    for (name, model) in
        ["pascal-trio", "mi50-w7000", "mi50x8"].into_iter().flat_map(|name| [(name, qwen_7b()), (name, qwen_32b())])
    {
        let mut devices = rig(name);
        let by_layers = plan(&model, &devices, &Request { grouping: Grouping::Never, ..free() }).unwrap();
        assert!(
            plan(&model, &devices, &free()).unwrap().predicted.decode_tps >= by_layers.predicted.decode_tps,
            "{name}"
        );
        devices.iter_mut().for_each(|device| device.speeds.link_gbs = 0.1);
        assert_eq!(plan(&model, &devices, &free()).unwrap().layout.groups, [], "{name}");
    }
}

#[test]
fn shares_follow_bandwidth_until_memory_stops_them() {
    let (mut devices, request) = (mi50s(60.0)[..2].to_vec(), Request { grouping: Grouping::Always, ..free() });
    let first_share = |devices: &[Device]| plan(&qwen_32b(), devices, &request).unwrap().stages[0].share.unwrap();
    devices[1].speeds.slow_down(3.0);
    assert!((first_share(&devices) - 0.75).abs() < 0.02);
    devices[0].memory = 9 << 30;
    assert!((0.4..0.5).contains(&first_share(&devices)));
}

#[test]
fn a_card_on_a_slow_link_follows_the_group_instead_of_joining_it() {
    let (mut devices, model) = (mi50s(60.0)[..3].to_vec(), qwen_32b());
    devices.iter_mut().for_each(|device| device.memory = 8 << 30);
    devices[2].speeds.exchange_us = Some(2000.0);
    let chosen = plan(&model, &devices, &free()).unwrap();
    assert!(chosen.layout.groups[0].ranks == [0, 1] && chosen.layout.route.len() == 2, "{:?}", chosen.layout);

    let saved = SavedPlan::parse(&SavedPlan::of(std::slice::from_ref(&chosen), &model).write().unwrap()).unwrap();
    assert_eq!(saved.layouts(&model).unwrap()[0].groups[0].weights, chosen.layout.groups[0].weights);
}

#[test]
fn a_saved_group_of_version_1_still_opens() {
    let layouts = SavedPlan::parse(&read("fixtures/plan-v1-tensor.json")).unwrap().layouts(&snowpiercer()).unwrap();
    assert_eq!((&layouts[0].groups[0].weights[..], layouts[0].route.len()), (&[1000, 500][..], 1));
}

#[test]
fn a_draft_goes_beside_the_model_or_else_on_a_spare_card() {
    let (model, draft) = (qwen_7b(), shape(24, 896, 4864, (7, 1), 152064).outline(|_| Format::Q8_0).unwrap());
    let (mut devices, request) = (rig("pascal-trio"), Request { grouping: Grouping::Never, ..free() });
    let homes = |devices: &[Device]| {
        let planner = Planner::new(&model, devices, &request).unwrap();
        let chosen = planner.with_drafts(&draft, planner.replicas().unwrap()).unwrap().remove(0);
        [ids(&chosen).join(" + "), ids(chosen.draft.as_ref().unwrap()).join(" + ")]
    };
    assert_eq!(homes(&devices), ["P104-100", "P104-100"]);
    devices[1].memory = devices[1].reserve + plan(&model, &devices, &request).unwrap().stages[0].bytes;
    (devices[0].speeds, devices[0].memory) = (devices[1].speeds.clone(), 2 << 30);
    assert_eq!(homes(&devices), ["P104-100", "GTX 1070"]);
}

#[test]
fn a_draft_takes_neither_speed_nor_context_from_the_model() {
    for (model, name) in [(qwen_32b(), "mi50-w7000"), (qwen_7b(), "pascal-trio")] {
        let (devices, request) = (rig(name), Request { context: None, ..free() });
        let planner = Planner::new(&model, &devices, &request).unwrap();
        let alone = planner.replicas().unwrap();
        assert_eq!(planner.with_drafts(&qwen_7b(), alone.clone()).unwrap()[0].layout, alone[0].layout, "{name}");
    }
}

#[test]
fn only_ranks_that_share_memory_pay_for_the_peer_buffers() {
    let (mut devices, request) = (mi50s(60.0)[..2].to_vec(), Request { grouping: Grouping::Always, ..free() });
    let bytes = |devices: &[Device]| plan(&qwen_32b(), devices, &request).unwrap().stages[0].bytes;
    let through_the_host = bytes(&devices);
    let Target::Device { shares_memory, .. } = &mut devices[0].target else { unreachable!() };
    *shares_memory = true;
    // An inbox of 64 rows of 5120 floats. The residual fits in what rounding had left of another allocation.
    assert_eq!(bytes(&devices) - through_the_host, 64 * 5120 * 4);
}
