//! OpenAI's API.

mod chat;
mod choices;
mod completions;
mod embeddings;
mod request;

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use crate::App;
use crate::failure::Result;
use crate::models::Slot;

pub(crate) fn routes() -> Router<Arc<App>> {
    Router::new()
        .route("/v1/chat/completions", post(chat::chat))
        .route("/v1/completions", post(completions::complete))
        .route("/v1/embeddings", post(embeddings::embed))
        .route("/v1/models", get(list))
        .route("/v1/models/{*name}", get(retrieve))
}

fn describe(slot: &Arc<Slot>) -> Value {
    json!({"id": slot.name, "object": "model", "created": slot.details.modified.as_second(), "owned_by": "vkinfer"})
}

async fn list(State(app): State<Arc<App>>) -> Json<Value> {
    Json(json!({"object": "list", "data": Vec::from_iter(app.models.list().await.iter().map(describe))}))
}

async fn retrieve(State(app): State<Arc<App>>, Path(name): Path<String>) -> Result<Json<Value>> {
    Ok(Json(describe(&app.models.find(Some(&name)).await?)))
}
