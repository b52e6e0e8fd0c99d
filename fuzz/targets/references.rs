//! A model's name, and after its first line one of Ollama's manifests. Neither may lead out of the stores.
#![no_main]

use std::fs;
use std::path::{Component, Path};

use vkinfer_fuzz::scratch;
use vkinfer_hub::{Settings, Source};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (name, manifest) = text.split_once('\n').unwrap_or((text, ""));
    let snapshot = format!("hub/models--a--b/snapshots/{}/b-Q4_0.gguf", "1".repeat(40));
    for path in ["ollama/manifests/registry.ollama.ai/library/small/latest", "ollama/blobs/sha256-aa", &snapshot] {
        let path = scratch().join(path);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, manifest)).unwrap();
    }
    let (hub_cache, ollama_stores) = (scratch().join("hub"), vec![scratch().join("ollama")]);
    let settings = Settings { hub_cache, ollama_stores, offline: true, ..Settings::from_environment() };
    if let Ok(Source::Gguf(path)) = vkinfer_hub::locate(Path::new(name), &settings, &|_| ()) {
        let is_inside = path.starts_with(scratch()) && path.components().all(|part| part != Component::ParentDir);
        assert!(is_inside || path == Path::new(name), "{path:?}");
    }
    let _ = vkinfer_gguf::shards::names(name);
});
