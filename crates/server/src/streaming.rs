//! Streams a request's events, in whichever API's words, and never leaves the connection silent.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::future::FutureExt;
use futures_util::stream::{self, StreamExt};
use serde::Serialize;
use tokio::time::{Instant, timeout, timeout_at};
use vkinfer::{Completion, Piece};

use crate::answers::{Answers, Start, Update};
use crate::failure::{Failure, Result};

/// Clients and proxies give up on a stream that says nothing for long.
const LONGEST_SILENCE: Duration = Duration::from_secs(5);
pub(crate) const SSE: &str = "text/event-stream";
pub(crate) const SSE_COMMENT: &str = ": keep-alive\n\n";

/// Pieces and completions come with the index of their answer.
pub(crate) enum Event<T> {
    Started(Start<T>),
    Piece(usize, Piece),
    Done(usize, Completion),
    /// Nothing has been written for a while. It may come before `Started`.
    Idle,
    /// Always the last.
    Failed(Failure),
}

pub(crate) fn sse(data: &impl Serialize) -> String {
    format!("data: {}\n\n", serde_json::to_string(data).unwrap_or_default())
}

/// Anthropic's API and the Responses API name each event by its `type`.
pub(crate) fn named_sse(data: &serde_json::Value) -> String {
    format!("event: {}\n{}", data["type"].as_str().unwrap_or_default(), sse(data))
}

/// `write` gives the text for each event, and must give some for [`Event::Idle`]. A request that fails at once gets its
/// HTTP status. One that first has to wait, as for a model to load, gets its failure in the stream.
pub(crate) async fn respond<T: Send + 'static>(
    starting: impl Future<Output = Result<(Start<T>, Answers)>> + Send + 'static,
    content_type: &'static str,
    write: impl FnMut(Event<T>) -> String + Send + 'static,
) -> Result<Response> {
    let all_events = |started| match started {
        Ok((start, answers)) => stream::iter([Event::Started(start)]).chain(later_events(answers)).boxed(),
        Err(failure) => stream::iter([Event::Failed(failure)]).boxed(),
    };
    let mut events = starting.map(all_events).flatten_stream().boxed();
    let first = match timeout(LONGEST_SILENCE, events.next()).await {
        Ok(Some(Event::Failed(failure))) => return Err(failure),
        Ok(event) => event,
        Err(_) => Some(Event::Idle),
    };
    let chunks = stream::unfold((stream::iter(first).chain(events), write), async |(mut events, mut write)| {
        let deadline = Instant::now() + LONGEST_SILENCE;
        loop {
            // Events that write nothing may come faster than they are read.
            let event = if Instant::now() < deadline { timeout_at(deadline, events.next()).await.ok() } else { None };
            let text = write(event.unwrap_or(Some(Event::Idle))?);
            if !text.is_empty() {
                return Some((Ok::<_, Infallible>(text), (events, write)));
            }
        }
    });
    let headers = [(header::CONTENT_TYPE, content_type), (header::CACHE_CONTROL, "no-cache")];
    // Without the last, nginx holds a stream back until its buffer is full.
    Ok((headers, [("x-accel-buffering", "no")], Body::from_stream(chunks)).into_response())
}

fn later_events<T>(answers: Answers) -> impl futures_util::Stream<Item = Event<T>> {
    stream::unfold(Some(answers), async |answers| {
        let mut answers = answers?;
        Some(match answers.next().await? {
            Ok((index, Update::Piece(piece))) => (Event::Piece(index, piece), Some(answers)),
            Ok((index, Update::Done(completion))) => (Event::Done(index, completion), Some(answers)),
            Err(failure) => (Event::Failed(failure), None),
        })
    })
}
