//! Which crate may depend on which. docs/architecture.md has the reasons.

use std::process::Command;

use serde_json::Value;

/// By what follows `vkinfer-`. The library itself is `vkinfer`.
const ALLOWED: [(&str, &[&str]); 11] = [
    ("gguf", &[]),
    ("shaders", &[]),
    ("text", &["gguf"]),
    ("hub", &["gguf"]),
    ("model", &["gguf"]),
    ("plan", &["gguf", "model"]),
    ("cpu", &["gguf", "model"]),
    ("vulkan", &["gguf", "model", "shaders"]),
    ("vkinfer", &["cpu", "gguf", "hub", "model", "plan", "text", "vulkan"]),
    ("server", &["vkinfer"]),
    ("cli", &["server", "vkinfer"]),
];
/// Each of these outside crates stays within one of ours.
const OWNERS: [(&str, &str); 5] =
    [("ash", "vulkan"), ("ureq", "hub"), ("axum", "server"), ("tokio", "server"), ("minijinja", "text")];

fn short(package: &Value) -> &str {
    package["name"].as_str().unwrap().trim_start_matches("vkinfer-")
}

#[test]
fn no_crate_reaches_past_its_layer() {
    let output =
        Command::new(env!("CARGO")).args(["metadata", "--no-deps", "--offline", "--format-version=1"]).output();
    let metadata: Value = serde_json::from_slice(&output.unwrap().stdout).unwrap();
    for package in metadata["packages"].as_array().unwrap().iter().filter(|package| package["publish"].is_null()) {
        let (own, allowed) = ALLOWED.into_iter().find(|(name, _)| *name == short(package)).unwrap();
        for other in package["dependencies"].as_array().unwrap().iter().filter(|other| other["kind"] != "dev") {
            let is_anothers = OWNERS.iter().any(|&(name, owner)| name == short(other) && owner != own);
            let is_allowed = if other["path"].is_string() { allowed.contains(&short(other)) } else { !is_anothers };
            assert!(is_allowed, "{own} depends on {}", short(other));
        }
    }
}
