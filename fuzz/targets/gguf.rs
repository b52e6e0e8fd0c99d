//! A header, as far as a model, and its plan.
#![no_main]

use std::sync::LazyLock;

use vkinfer_gguf::Gguf;
use vkinfer_model::Model;
use vkinfer_plan::{Device, Request, rig_file};

const FILE_BYTES: u64 = 1 << 40;
const RIG: &str = "host = { memory = '9G', bandwidth_gbs = 9, tflops = 1 }
device = [{ name = 'card', memory = '1G', bandwidth_gbs = 99, tflops = 9, link_gbs = 9 }]";
static DEVICES: LazyLock<Vec<Device>> = LazyLock::new(|| rig_file::parse(RIG).unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(file) = Gguf::from_header(bytes.into(), FILE_BYTES) else { return };
    assert!(file.tensors().iter().all(|tensor| tensor.offset + tensor.bytes <= FILE_BYTES));
    assert!(file.metadata().filter_map(|(_, value)| value.as_array()).all(|array| array.len() == array.count()));
    if let Ok(model) = Model::from_header(&file) {
        vkinfer_fuzz::plan(&model, &DEVICES, &Request { context: Some(256), chunk: Some(64), ..Request::default() });
    }
});
