//! Ollama's API.

mod catalogue;
mod embed;
mod generate;
mod request;

use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::{any, get, post};

use crate::App;
use crate::failure::Failure;

const GET_A_MODEL: &str = "this server downloads nothing for its clients. On its machine, start it as `vkinfer serve \
    hf:OWNER/REPO`; or fetch the model with `vkinfer run` or Ollama itself, and start it with no MODEL";
const MAKE_A_MODEL: &str = "this server makes no models. On its machine, start it as `vkinfer serve FILE.gguf --alias NAME`; \
    `vkinfer convert` makes such a file from safetensors";
const KEEP_A_MODEL: &str = "this server never changes or sends its model files; manage them on its machine";
const REFUSED: [(&str, &str); 6] = [
    ("/api/pull", GET_A_MODEL),
    ("/api/create", MAKE_A_MODEL),
    ("/api/copy", MAKE_A_MODEL),
    ("/api/blobs/{digest}", MAKE_A_MODEL),
    ("/api/push", KEEP_A_MODEL),
    ("/api/delete", KEEP_A_MODEL),
];

pub(crate) fn routes() -> Router<Arc<App>> {
    let routes = Router::new()
        .route("/api/chat", post(generate::chat))
        .route("/api/generate", post(generate::generate))
        .route("/api/embed", post(embed::embed))
        .route("/api/embeddings", post(embed::embed_one))
        .route("/api/tags", get(catalogue::tags))
        .route("/api/show", post(catalogue::show))
        .route("/api/ps", get(catalogue::ps))
        .route("/api/version", get(catalogue::version));
    REFUSED
        .into_iter()
        .fold(routes, |routes, (path, advice)| routes.route(path, any(Failure::new(StatusCode::FORBIDDEN, advice))))
}
