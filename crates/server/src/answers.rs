//! Runs a request's work on its model, whichever API it came by.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, Stream, StreamExt};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use vkinfer::{Completion, Engine, Generation, Piece};

use crate::blocking;
use crate::failure::{Failure, Result};
use crate::models::Lease;
use crate::posted::Place;

const MAX_EMBEDDINGS: usize = 2048;

pub(crate) enum Update {
    Piece(Piece),
    Done(Completion),
}

/// Several answers in progress, by index. Dropping it cancels them.
pub(crate) struct Answers {
    updates: UnboundedReceiver<Result<(usize, Update)>>,
    _place: Place,
}

fn updates((index, generation): (usize, Generation)) -> impl Stream<Item = Result<(usize, Update)>> + Send + Unpin {
    Box::pin(stream::unfold(Some(generation), move |generation| async move {
        let mut generation = generation?;
        Some(match generation.next_piece().await {
            Some(Ok(piece)) => (Ok((index, Update::Piece(piece))), Some(generation)),
            _ => (generation.finish().await.map(|whole| (index, Update::Done(whole))).map_err(Failure::from), None),
        })
    }))
}

impl Answers {
    /// `start` may return something more, which is passed on.
    ///
    /// Answers are collected whether or not the client reads them, so one that does not keeps no model loaded.
    pub async fn start<T: Send + 'static>(
        lease: Lease,
        place: Place,
        start: impl FnOnce(&Engine) -> Result<(Vec<Generation>, T)> + Send + 'static,
    ) -> Result<(Answers, T)> {
        let (started, lease) = blocking(move || (start(&lease.engine().grouped()), lease)).await;
        let ((generations, more), (sender, receiver)) = (started?, unbounded_channel());
        tokio::spawn(async move {
            let all = stream::select_all(generations.into_iter().enumerate().map(updates));
            let forward = all.take_until(sender.closed()).for_each(async |update| _ = sender.send(update));
            if let Err(failure) = lease.unless_ending(forward).await {
                _ = sender.send(Err(failure));
            }
            // Before the sender, so that a client which has its answer finds the model idle.
            drop(lease);
        });
        Ok((Answers { updates: receiver, _place: place }, more))
    }

    /// In order of index.
    pub async fn finish(mut self) -> Result<Vec<Completion>> {
        let mut all = std::collections::BTreeMap::new();
        while let Some(update) = self.updates.recv().await {
            if let (index, Update::Done(completion)) = update? {
                all.insert(index, completion);
            }
        }
        Ok(all.into_values().collect())
    }

    /// `write` gives the text for each update. A failure is the last.
    pub fn stream(
        self,
        content_type: &'static str,
        write: impl FnMut(Result<(usize, Update)>) -> String + Send + 'static,
    ) -> Response {
        let updates = stream::unfold(Some(self), |answers| async move {
            let mut answers = answers?;
            let update = answers.updates.recv().await?;
            let rest = update.is_ok().then_some(answers);
            Some((update, rest))
        });
        let chunks = updates.map(write).filter(|text| std::future::ready(!text.is_empty())).map(Ok::<_, Infallible>);
        let headers = [(header::CONTENT_TYPE, content_type), (header::CACHE_CONTROL, "no-cache")];
        // Without the last, nginx holds a stream back until its buffer is full.
        (headers, [("x-accel-buffering", "no")], Body::from_stream(chunks)).into_response()
    }
}

/// Returns the vectors, cut to `dimensions` and scaled back to a length of 1, and how many tokens they took.
pub(crate) async fn embed<T: Send + 'static>(
    lease: Lease,
    inputs: Vec<T>,
    encode: impl Fn(&Engine, T) -> Vec<u32> + Send + 'static,
    dimensions: Option<usize>,
) -> Result<(Vec<Vec<f32>>, usize)> {
    if inputs.len() > MAX_EMBEDDINGS {
        return Err(Failure::bad(format_args!("there are {} inputs, and the limit is {MAX_EMBEDDINGS}", inputs.len())));
    }
    let start = move |engine: &Engine, (index, input)| {
        let tokens = encode(engine, input);
        engine
            .embed(&tokens)
            .map(|embedding| (embedding, tokens.len()))
            .map_err(|error| Failure::from(error).about(index))
    };
    let start_all = move || {
        let engine = lease.engine().grouped();
        (inputs.into_iter().enumerate().map(|input| start(&engine, input)).collect::<Result<Vec<_>>>(), lease)
    };
    let ((started, _lease), mut vectors, mut total) = (blocking(start_all).await, Vec::new(), 0);
    for (embedding, tokens) in started? {
        let mut vector = embedding.finish().await?;
        if let Some(dimensions) = dimensions {
            if !(1..=vector.len()).contains(&dimensions) {
                return Err(Failure::bad(format_args!(
                    "dimensions is {dimensions}, and must be from 1 to {}",
                    vector.len()
                )));
            }
            vector.truncate(dimensions);
            let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
            vector.iter_mut().for_each(|value| *value /= length);
        }
        vectors.push(vector);
        total += tokens;
    }
    Ok((vectors, total))
}
