use vkinfer_gguf::{Entry, Format, Gguf, Value, Writer};
use vkinfer_model::program::{Blueprint, Target};
use vkinfer_model::synthetic::Shape;
use vkinfer_model::{Capacity, Model};

/// Describes a fixture's header, without its vocabulary, after an edit.
fn edit(name: &str, rename: impl Fn(&str) -> String, edit: impl Fn(&mut Writer)) -> Result<Model, String> {
    let path = format!("{}/../../models/fixtures/{name}.gguf", env!("CARGO_MANIFEST_DIR"));
    let (file, mut writer) = (Gguf::open(path.as_ref()).unwrap(), Writer::default());
    for (key, value) in file.metadata().filter(|(key, _)| !key.starts_with("tokenizer")) {
        let entry = match value {
            Value::Integer(number) => Entry::Integer(number as u32),
            Value::Float(number) => Entry::Float(number as f32),
            Value::Bool(flag) => Entry::Bool(flag),
            Value::Array(_) => continue,
            other => Entry::String(rename(other.as_str().unwrap())),
        };
        writer.set(rename(key), entry);
    }
    file.tensors().iter().for_each(|tensor| writer.declare(rename(&tensor.name), &tensor.shape, tensor.format));
    edit(&mut writer);
    let (header, file_bytes) = writer.header();
    Model::from_header(&Gguf::from_header(header, file_bytes).unwrap()).map_err(|error| error.to_string())
}

fn edited(change: impl Fn(&mut Writer)) -> Result<Model, String> {
    edit("llama", str::to_owned, change)
}

#[test]
fn what_cannot_run_is_named() {
    let text = |text: &str| Entry::String(text.into());
    let cases = [
        ("general.architecture", text("mamba"), "\"mamba\" is not supported; supported: afmoe, bert,"),
        ("general.architecture", text("clip"), "vision projector"),
        ("general.type", text("adapter"), "LoRA adapter"),
        ("prism.hadamard.version", Entry::Integer(1), "prism.hadamard.version says"),
        ("llama.block_count", Entry::Integer(7), "its tensors have more"),
        ("llama.nextn_predict_layers", Entry::Integer(99), "gives 0 layers"),
        ("llama.attention.causal", Entry::Bool(false), "only with causal attention"),
        ("llama.attention.layer_norm_rms_epsilon", Entry::Float(-1.0), "is negative"),
        ("llama.block_count", Entry::Integer(9), "blk.8.attn_q.weight is missing"),
        ("llama.block_count", Entry::Integer(u32::MAX), "from 1 to 1024"),
        ("llama.feed_forward_length", Entry::Integer(176), "has shape [32, 64], but the metadata gives [32, 176, 1]"),
        ("llama.attention.head_count", Entry::Integer(0), "head_count should be"),
        ("llama.attention.head_count_kv", Entry::Integer(3), "cannot share"),
        ("llama.rope.dimension_count", Entry::Integer(26), "from 1 to 16"),
        ("llama.rope.scaling.type", text("dynamic"), "supported: none, linear, yarn"),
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
        writer.set("llama.attention.head_count_kv", Entry::Integers(vec![2; 9]));
        writer.declare("blk.8.nextn.eh_proj.weight", &[4], Format::F32);
        writer.set("llama.block_count", Entry::Integer(9));
        writer.set("llama.nextn_predict_layers", Entry::Integer(1));
    });
    let sizes = |model: Model| (model.layers.len(), model.weight_bytes());
    assert_eq!(sizes(model.unwrap()), sizes(edited(|_| ()).unwrap()));
}

#[test]
fn ollamas_spellings_describe_the_same_model() {
    let cases: [(&str, &[(&str, &str)]); 3] = [
        (
            "gpt-oss",
            &[
                ("gpt-oss", "gptoss"),
                ("attn_output", "attn_out"),
                ("attn_sinks.weight", "attn_sinks"),
                ("post_attention_norm", "ffn_norm"),
            ],
        ),
        (
            "mistral3",
            &[
                ("yarn_beta", "beta"),
                ("yarn_log_multiplier", "mscale_all_dim"),
                ("attention.temperature_scale", "rope.scaling_beta"),
            ],
        ),
        ("qwen35", &[("ssm_dt.bias", "ssm_dt")]),
    ];
    for (name, spellings) in cases {
        let rename =
            |text: &str| spellings.iter().fold(text.to_owned(), |text, (usual, theirs)| text.replace(usual, theirs));
        let layers = |model: Model| {
            let text = rename(&format!("{:?}", model.layers));
            // Shorter names move the tensors.
            text.split("offset: ").map(|part| part.trim_start_matches(char::is_numeric)).collect::<String>()
        };
        let (usual, theirs) = (edit(name, str::to_owned, |_| ()).unwrap(), edit(name, rename, |_| ()).unwrap());
        assert_eq!(usual.architecture, theirs.architecture);
        assert!(layers(usual) == layers(theirs), "{name}");
    }
}

#[test]
fn groups_that_cannot_give_enough_experts_are_refused() {
    let with_groups = |groups| {
        edit("qwen3moe", str::to_owned, |writer| {
            writer.set("qwen3moe.expert_group_count", Entry::Integer(groups));
            writer.set("qwen3moe.expert_group_used_count", Entry::Integer(1));
        })
    };
    assert!(with_groups(3).unwrap_err().contains("expert_group_count") && with_groups(2).is_ok());
}

#[test]
fn the_logit_cap_in_ollamas_gemma_3_is_ignored() {
    let cap = |is_from_ollama: bool| {
        let capped = |writer: &mut Writer| {
            writer.set("gemma3.final_logit_softcapping", Entry::Float(30.0));
            if is_from_ollama {
                writer.set("gemma3.rope.local.freq_base", Entry::Float(1e4));
            }
        };
        edit("gemma3", str::to_owned, capped).unwrap().output_layer.cap
    };
    assert_eq!([cap(false), cap(true)], [Some(30.0), None]);
}

#[test]
fn a_window_and_a_recurrent_state_do_not_grow_with_the_context() {
    for (name, growing) in [("gemma3", 1), ("gpt-oss", 1), ("qwen35", 1)] {
        let model = edit(name, str::to_owned, |_| ()).unwrap();
        let bytes = |block, context| model.block(block).cache_bytes(Capacity::new(64, context, 1));
        assert_eq!(
            (0..model.block_count()).filter(|&block| bytes(block, 1 << 20) > bytes(block, 512)).count(),
            growing,
            "{name}"
        );
    }
}

#[test]
fn a_programs_bytes_are_the_sum_that_the_planner_takes() {
    let mut rng = fastrand::Rng::with_seed(4);
    let features = Shape::features(Format::IQ4_NL).into_iter().map(|(_, shape)| shape);
    for shape in Format::ALL.map(Shape::awkward).into_iter().chain(features) {
        let model = Shape { layers: 2, biases: rng.bool(), ..shape }.outline(|_| shape.format).unwrap();
        for target in [Target::Host, Target::device(1 << 20)] {
            let capacity = Capacity::new(rng.usize(1..100), rng.usize(1..900), rng.usize(1..4));
            let blueprint =
                Blueprint { streams: target != Target::Host && rng.bool(), ..Blueprint::new(&model, capacity, target) };
            let ranges = [0..rng.usize(1..3), 3..rng.usize(4..6)];
            let block_bytes: u64 =
                ranges.iter().cloned().flatten().map(|block| blueprint.sizes().unwrap().blocks[block]).sum();
            assert_eq!(
                blueprint.program(&ranges).unwrap().bytes(),
                block_bytes
                    + blueprint.sizes().unwrap().scratch[usize::from(blueprint.streams)]
                        [usize::from(ranges[1].end == 5)]
            );
        }
    }
}

#[test]
fn repacking_does_not_grow_whole_tiles() {
    for format in Format::ALL {
        // Its five digits to a byte become two bits each.
        let on_device = if format == Format::TQ1_0 { Format::TQ2_0 } else { format };
        assert_eq!(vkinfer_model::layout::tile_bytes(format, 768), on_device.bytes(768 * 64) as u64, "{format}");
    }
}
