//! Rig files, saved plans and pictures. The version 1 fixtures must stay readable for ever.

use vkinfer_plan::saved::SavedPlan;
use vkinfer_plan::{Device, Planner, Request, rig_file};

use crate::{plan, qwen_7b, qwen_32b, read, rig};

#[test]
fn version_1_of_the_rig_file_reads_and_round_trips() {
    let mut devices = rig_file::parse(&read("fixtures/rig-v1.toml")).unwrap();
    let facts =
        |device: &Device| (device.id.clone(), device.kind, device.budget(), device.target, device.pci_address.clone());
    assert_eq!(
        devices.iter().map(|device| device.id.as_str()).collect::<Vec<_>>(),
        ["Card", "Card#2", "Built in", "cpu"]
    );
    assert_eq!(devices.iter().map(|device| device.budget() >> 20).collect::<Vec<_>>(), [7424, 7424, 1948, 15872]);
    assert_eq!(
        (devices[0].speeds.weights_gbs, devices[0].speeds.hop_us, devices[0].speeds.format_gbs.len()),
        (200.0, 70.0, 1)
    );
    let (before, host) = (devices.clone(), devices.pop().unwrap());
    let again = rig_file::parse(&rig_file::write(&host, &devices).unwrap()).unwrap();
    assert_eq!(again.iter().map(facts).collect::<Vec<_>>(), before.iter().map(facts).collect::<Vec<_>>());
    assert_eq!(again[0].speeds, before[0].speeds);
}

#[test]
fn a_bad_rig_file_names_the_cause() {
    let cases = [
        ("[host]", "version = 2\n[host]", "version 2"),
        ("\"16GiB\"", "\"16 gigs\"", "\"16 gigs\" is not a size"),
        ("\"16GiB\"", "16", "give it a unit"),
        ("bandwidth_gbs = 1024", "bandwith_gbs = 1024", "bandwith_gbs"),
        ("bandwidth_gbs = 1024", "bandwidth_gbs = 0", "Instinct MI50: bandwidth_gbs is 0"),
        ("tflops = 2.4", "tflops = nan", "FirePro W7000: tflops is NaN"),
        ("display = true", "count = 99999999999", "more than 256"),
    ];
    for (old, new, expected) in cases {
        let error = rig_file::parse(&read("rigs/mi50-w7000.toml").replace(old, new)).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn version_1_of_the_saved_plan_follows_its_cards_or_refuses() {
    let saved = SavedPlan::parse(&read("fixtures/plan-v1.json")).unwrap();
    let layout = saved.layouts(&qwen_7b()).unwrap().remove(0);
    assert_eq!(layout.route, [(0, 0..9), (1, 9..30), (2, 30..57)]);
    assert_eq!((layout.capacity.context, layout.capacity.rows, layout.capacity.sequences), (8192, 256, 2));
    assert_eq!(layout.streaming.map(|streaming| (streaming.device, streaming.from_rows)), Some((1, 64)));
    assert!(saved.layouts(&qwen_32b()).unwrap_err().to_string().contains("another model"));

    let at = |addresses: [&str; 2]| {
        let mut devices = rig("mi50x8").split_off(6);
        devices.iter_mut().zip(addresses).for_each(|(card, bus)| card.pci_address = Some(format!("0000:{bus}:00.0")));
        saved.find_devices(&devices).map_err(|error| error.to_string())
    };
    assert_eq!((at(["03", "06"]).unwrap(), at(["06", "03"]).unwrap()), (vec![2, 0, 1], vec![2, 1, 0]));
    assert!(at(["03", "07"]).unwrap_err().contains("at 0000:06:00.0, which is not there"));
}

#[test]
fn a_saved_plan_that_just_misses_runs_with_a_smaller_ubatch() {
    let (model, mut devices) = (qwen_7b(), rig("mi50-w7000"));
    let chosen = plan(&model, &devices, &Request::default()).unwrap();
    let request =
        Request { placement: vkinfer_plan::Placement::Saved(vec![chosen.layout.clone()]), ..Request::default() };
    let stage = &chosen.stages[0];
    let mut follow = |bytes: u64| {
        devices[stage.index].memory = devices[stage.index].reserve + bytes;
        Planner::new(&model, &devices, &request).unwrap().replicas().map(|plans| plans[0].layout.capacity.rows).ok()
    };
    let rows = chosen.layout.capacity.rows;
    assert_eq!(
        [stage.bytes, stage.bytes - 1, stage.weight_bytes()].map(&mut follow),
        [Some(rows), Some(rows / 2), None]
    );
}

#[test]
fn a_saved_plan_is_checked() {
    let cases = [
        ("\"version\": 1", "\"version\": 7", "version 7"),
        ("[9, 30]", "[10, 30]", "do not follow"),
        ("57", "56", "56 units"),
        ("8192", "0", "context is 0"),
    ];
    for (old, new, expected) in cases {
        let error = SavedPlan::parse(&read("fixtures/plan-v1.json").replace(old, new))
            .and_then(|saved| saved.layouts(&qwen_7b()));
        assert!(error.unwrap_err().to_string().contains(expected), "{expected}");
    }
}

#[test]
fn names_stay_text_in_the_picture() {
    let (model, mut devices, request) = (qwen_7b(), rig("mi50-w7000"), Request::default());
    devices[0].id = "<script>&".into();
    let plan = plan(&model, &devices, &request).unwrap();
    let svg = {
        let plans = [plan];
        vkinfer_plan::svg(&plans, "\"</text>", &Planner::new(&model, &devices, &request).unwrap().explain(&plans))
    };
    assert!(!svg.contains("<script") && svg.contains("&lt;script&gt;&amp;") && svg.contains("&quot;&lt;/text&gt;"));
}
