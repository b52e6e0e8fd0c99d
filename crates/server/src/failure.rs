//! Errors, in the shape of whichever API was asked.

use std::fmt::Display;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value as Json, json};
use vkinfer::ErrorKind;

/// A message may quote what it refuses, which can be megabytes.
const MAX_MESSAGE_CHARS: usize = 2000;
const TOO_LONG: &str = "context_length_exceeded";

pub(crate) type Result<T> = std::result::Result<T, Failure>;

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    status: StatusCode,
    pub message: String,
    /// OpenAI's, where clients act on one.
    code: Option<&'static str>,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Display) -> Failure {
        Failure { status, message: message.to_string().chars().take(MAX_MESSAGE_CHARS).collect(), code: None }
    }

    pub fn bad(message: impl Display) -> Failure {
        Failure::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn with_code(self, code: &'static str) -> Failure {
        Failure { code: Some(code), ..self }
    }

    /// Says which of a request's inputs it concerns.
    pub fn about(self, index: usize) -> Failure {
        self.at(format_args!("input {index}"))
    }

    /// Says which field it concerns.
    pub fn at(self, field: impl Display) -> Failure {
        Failure { message: format!("{field}: {}", self.message), ..self }
    }

    pub fn for_anthropic(&self) -> Json {
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            400..500 => "invalid_request_error",
            _ => "api_error",
        };
        let mut numbers =
            self.message.split(|character: char| !character.is_ascii_digit()).filter(|digits| !digits.is_empty());
        let message = match (self.code, numbers.next(), numbers.next()) {
            // Claude Code shortens its conversation when it reads these words.
            (Some(TOO_LONG), Some(tokens), Some(context)) => {
                format!("prompt is too long: {tokens} tokens > {context} maximum")
            }
            _ => self.message.clone(),
        };
        json!({"type": "error", "error": {"type": kind, "message": message}})
    }

    pub fn for_llama(&self) -> Json {
        let mut body = self.for_openai();
        body["error"]["code"] = self.status.as_u16().into();
        if self.code == Some(TOO_LONG) {
            body["error"]["type"] = "exceed_context_size_error".into();
        }
        body
    }

    /// For a response that fails after its stream has begun. Codex tries again after any but the first two.
    pub fn code_for_responses(&self) -> &'static str {
        match self.code {
            Some(TOO_LONG) => TOO_LONG,
            _ if self.status.is_client_error() => "invalid_prompt",
            _ => "server_error",
        }
    }

    pub fn for_ollama(&self) -> Json {
        json!({"error": self.message})
    }

    pub fn for_openai(&self) -> Json {
        let kind = if self.status.is_client_error() { "invalid_request_error" } else { "server_error" };
        json!({"error": {"message": self.message, "type": kind, "param": null, "code": self.code}})
    }

    pub fn respond(&self, path: &str) -> Response {
        let body = match path {
            _ if path.starts_with("/api/") => self.for_ollama(),
            _ if path.starts_with("/v1/messages") => self.for_anthropic(),
            _ if crate::llama::has(path) => self.for_llama(),
            _ => self.for_openai(),
        };
        let advice = match self.status {
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            StatusCode::SERVICE_UNAVAILABLE => Some([(header::RETRY_AFTER, "1")]),
            _ => None,
        };
        (self.status, advice, axum::Json(body)).into_response()
    }
}

/// For errors of a model that is loaded. Those of its template are taken for the request's doing.
impl From<vkinfer::Error> for Failure {
    fn from(error: vkinfer::Error) -> Failure {
        match error.kind() {
            ErrorKind::PromptTooLong => Failure::bad(error).with_code(TOO_LONG),
            ErrorKind::InvalidInput | ErrorKind::BadFile | ErrorKind::Unsupported | ErrorKind::Template => {
                Failure::bad(error)
            }
            _ => Failure::new(StatusCode::SERVICE_UNAVAILABLE, error),
        }
    }
}

/// The guard, which knows the path, gives it its body.
impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.status, axum::Extension(self)).into_response()
    }
}
