use vkinfer_gguf::{Entry, Format, Gguf, Value, Writer};
use vkinfer_model::program::{Blueprint, Target};
use vkinfer_model::synthetic::Shape;
use vkinfer_model::{Capacity, Model};

/// Describes a good model's header after an edit.
fn edited(edit: impl Fn(&mut Writer)) -> Result<Model, String> {
    let ((file, _), mut writer) = (Shape::awkward(Format::F16).build(0).unwrap(), Writer::default());
    for (key, value) in file.metadata() {
        let entry = match value {
            Value::Integer(number) => Entry::Integer(number as u32),
            Value::Float(number) => Entry::Float(number as f32),
            other => Entry::String(other.as_str().unwrap().into()),
        };
        writer.set(key, entry);
    }
    file.tensors().iter().for_each(|tensor| writer.declare(&tensor.name, &tensor.shape, tensor.format));
    edit(&mut writer);
    let (header, file_bytes) = writer.header();
    Model::from_header(&Gguf::from_header(header, file_bytes).unwrap()).map_err(|error| error.to_string())
}

#[test]
fn what_cannot_run_is_named() {
    let text = |text: &str| Entry::String(text.into());
    let cases = [
        ("general.architecture", text("mamba"), "\"mamba\" is not supported; supported: llama, qwen2, qwen3"),
        ("general.architecture", text("clip"), "vision projector"),
        ("general.type", text("adapter"), "LoRA adapter"),
        ("split.count", Entry::Integer(3), "shard"),
        ("llama.expert_count", Entry::Integer(8), "Mixtral"),
        ("llama.block_count", Entry::Integer(2), "blk.1.attn_norm.weight is missing"),
        ("llama.block_count", Entry::Integer(u32::MAX), "from 1 to 1024"),
        ("llama.feed_forward_length", Entry::Integer(176), "has shape [100, 172], but the metadata gives [100, 176]"),
        ("llama.attention.head_count", Entry::Integer(0), "head_count should be"),
        ("llama.attention.head_count_kv", Entry::Integer(2), "cannot share"),
        ("llama.rope.dimension_count", Entry::Integer(26), "from 1 to 24"),
        ("llama.rope.scaling.type", text("longrope"), "supported: none, linear, yarn"),
        ("llama.rope.freq_base", text("many"), "should be a finite number"),
    ];
    for (key, entry, expected) in cases {
        let error = edited(|writer| writer.set(key, entry.clone())).unwrap_err();
        assert!(error.contains(expected), "{key}: {error}");
    }
    assert!(
        edited(|writer| writer.declare("blk.0.surprise", &[4], Format::F32)).unwrap_err().contains("blk.0.surprise")
    );
}

#[test]
fn extras_and_per_layer_arrays_load() {
    let model = edited(|writer| {
        writer.declare("v.blk.0.attn_q.weight", &[4], Format::F32);
        writer.set("llama.attention.head_count_kv", Entry::Integers(vec![1]));
    });
    assert_eq!(model.unwrap().layers[0].mixer.heads.kv, 1);
}

#[test]
fn a_programs_bytes_are_the_sum_that_the_planner_takes() {
    let mut rng = fastrand::Rng::with_seed(4);
    for format in Format::ALL {
        let (_, model) = Shape { layers: 2, biases: rng.bool(), ..Shape::awkward(format) }.build(0).unwrap();
        for target in [Target::Host, Target::Device { max_binding: 1 << 20 }] {
            let capacity = Capacity::new(rng.usize(1..100), rng.usize(1..900), rng.usize(1..4));
            let blueprint =
                Blueprint { streams: target != Target::Host && rng.bool(), ..Blueprint::new(&model, capacity, target) };
            let ranges = [0..rng.usize(1..3), 3..rng.usize(4..6)];
            let units: u64 = ranges.iter().cloned().flatten().map(|unit| blueprint.unit_bytes(unit).unwrap()).sum();
            assert_eq!(
                blueprint.program(&ranges).unwrap().bytes(),
                units + blueprint.scratch_bytes(ranges[1].end == 5).unwrap()
            );
        }
    }
}

#[test]
fn repacking_does_not_grow_whole_tiles() {
    for format in Format::ALL {
        assert_eq!(vkinfer_model::layout::tile_bytes(format, 768), format.bytes(768 * 64) as u64, "{format}");
    }
}
