//! One model in the many forms in which files come. `models/tools/file_forms.py` writes them with the gguf package and
//! llama-gguf-split.

use std::fs;
use std::path::{Path, PathBuf};

use vkinfer::{Engine, ErrorKind};

fn form(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../models/fixtures/forms").join(name)
}

fn shard(number: usize) -> String {
    format!("shard-0000{number}-of-00003.gguf")
}

/// With the bytes that were planned.
fn logits(path: &Path) -> Result<(Vec<f32>, u64), String> {
    let engine =
        Engine::builder(path).devices(["cpu"]).threads(1).context(64).load().map_err(|error| error.to_string())?;
    let mut all = Vec::new();
    engine.logits(&engine.encode("a few words"), |_, logits| all.extend(logits)).unwrap();
    Ok((all, engine.plan().stages()[0].planned_bytes))
}

#[test]
fn every_form_gives_the_logits_of_the_clean_file_in_the_same_memory() {
    let (clean, paths) =
        (logits(&form("clean.gguf")).unwrap(), Vec::from_iter(fs::read_dir(form("")).unwrap().flatten()));
    assert!(paths.len() == 7 && clean.0.iter().any(|logit| logit.abs() > 1.0));
    for path in paths {
        assert!(logits(&path.path()).unwrap() == clean, "{path:?}");
    }
}

#[test]
fn a_missing_cut_foreign_or_renamed_shard_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let (place, bytes) = (|number| folder.path().join(shard(number)), |number| fs::read(form(&shard(number))).unwrap());
    [1, 3].into_iter().for_each(|number| fs::write(place(number), bytes(number)).unwrap());
    let assert_blamed = |problem: &str| {
        let error = logits(&place(3)).unwrap_err();
        assert!(error.contains(&format!("shard {}", shard(2))) && error.contains(problem), "{error}");
    };
    assert_blamed("missing");
    for (content, problem) in [
        (&bytes(2)[..2000], "incomplete"),
        (&bytes(3), "does not belong"),
        (&fs::read(form("clean.gguf")).unwrap(), "does not belong"),
    ] {
        fs::write(place(2), content).unwrap();
        assert_blamed(problem);
    }
    fs::rename(place(1), folder.path().join("model.gguf")).unwrap();
    assert!(logits(&folder.path().join("model.gguf")).unwrap_err().contains("NAME-00001-of-00003.gguf"));
}

#[test]
fn a_damaged_model_is_told_from_an_unsupported_one() {
    let (folder, clean) = (tempfile::tempdir().unwrap(), fs::read(form("clean.gguf")).unwrap());
    let (path, at) = (folder.path().join("model"), clean.windows(5).position(|bytes| bytes == b"llama").unwrap());
    for (content, kind) in [
        (clean[..clean.len() / 2].to_vec(), ErrorKind::BadFile),
        ([b"GGUF\x04", &clean[5..]].concat(), ErrorKind::Unsupported),
        ([&clean[..at], b"mamba", &clean[at + 5..]].concat(), ErrorKind::Unsupported),
    ] {
        fs::write(&path, content).unwrap();
        assert_eq!(Engine::builder(&path).devices(["cpu"]).load().unwrap_err().kind(), kind);
    }
}

#[test]
fn nothing_that_is_saved_replaces_the_model() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model");
    fs::copy(form("clean.gguf"), &path).unwrap();
    let engine = Engine::builder(&path).devices(["cpu"]).threads(1).context(64).trace(true).load().unwrap();
    for outcome in [engine.plan().save(&path), engine.save_trace(&path)] {
        assert!(outcome.unwrap_err().to_string().contains("it is a model"));
    }
    assert!(fs::read(&path).unwrap() == fs::read(form("clean.gguf")).unwrap());

    let weights = folder.path().join("model.safetensors");
    fs::write(folder.path().join("config.json"), "{}").and_then(|()| fs::write(&weights, "weights")).unwrap();
    let error = vkinfer::convert(folder.path(), &weights, None, |_| ()).unwrap_err();
    assert!(error.to_string().contains("part of a model"), "{error}");
    assert_eq!(engine.plan().save(folder.path().join("config.json")).unwrap_err().kind(), ErrorKind::InvalidInput);
}
