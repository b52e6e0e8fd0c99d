//! The other ranks' side: offers this machine's devices, and runs the stages that rank 0 opens on them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use serde::Serialize;
use vkinfer_gguf::Gguf;
use vkinfer_model::program::Target;
use vkinfer_model::{Fault, Model};
use vkinfer_plan::Device;

use super::link::{Link, REQUESTS};
use super::wire::{self, Fingerprint, Offer, Refusal, Request, Run, Shortlists};
use crate::backend::{Backend, Extras, Order};
use crate::machine::speeds;
use crate::sampling::shorten;
use crate::{EngineBuilder, Error, ErrorKind, ModelFile, Result, lock};

struct Held<'a> {
    settings: &'a EngineBuilder,
    file: Arc<Gguf>,
    model: Model,
    fingerprint: Fingerprint,
}

/// One request's way back to rank 0.
#[derive(Clone, Copy)]
struct Answerer {
    link: &'static Link,
    channel: u16,
}

impl Answerer {
    fn send(self, answer: std::result::Result<impl Serialize, Refusal>, floats: &[f32]) {
        self.link.send(0, self.channel, &wire::pack(&answer, &[floats]));
    }
}

fn offer(device: &Device) -> Result<Offer> {
    let Device { id, name, memory, reserve, target, .. } = device.clone();
    let max_binding = if let Target::Device { max_binding } = target { Some(max_binding) } else { None };
    Ok(Offer { id, name, memory, reserve, max_binding, speeds: speeds::to_text(device)? })
}

/// Rank 0 would wait for ever for a thread that has panicked.
fn surviving<T>(work: impl FnOnce() -> std::result::Result<T, Fault>) -> std::result::Result<T, Refusal> {
    Ok(catch_unwind(AssertUnwindSafe(work))
        .map_err(|_| Refusal::Other("it stopped after an internal error".into()))??)
}

impl<'a> Held<'a> {
    fn open(settings: &'a EngineBuilder) -> Result<Self> {
        let file = ModelFile::with_weights(&settings.model, &*settings.reporter.0)?;
        Ok(Held { settings, model: file.model()?, fingerprint: wire::fingerprint(&file.gguf), file: file.gguf })
    }

    /// Returns when rank 0 closes the stage.
    fn serve(&self, (target, backend): (Target, Backend), order: &Order, answerer: Answerer) {
        let opened = surviving(|| {
            let program = order.program(&self.model, target)?;
            let opened = backend.fulfil(
                (&self.file, &self.model),
                (order, program.clone()),
                Extras::NONE,
                &self.settings.reporter,
            )?;
            Ok((opened.into_stage(None), program))
        });
        let (stage, program) = match opened {
            Ok(opened) => opened,
            Err(refusal) => return answerer.send(Err::<(), _>(refusal), &[]),
        };
        answerer.send(Ok(lock(&stage).allocated_bytes()), &[]);
        while let Ok((Some(Run { segment, mut step, values: len }), mut values)) =
            wire::unpack(&answerer.link.receive(0, answerer.channel))
        {
            let lists = surviving(|| {
                step.extras = values.split_off(len);
                let mut lists = lock(&stage).run(segment, &step, &mut values)?;
                if !program.segments[segment].head.is_empty() {
                    lists = shorten(&step, lists, &mut values, program.vocabulary);
                }
                Ok(Shortlists::from_iter(
                    lists
                        .into_iter()
                        .map(|list| list.into_iter().map(|(token, logit)| (token, logit.to_bits())).collect()),
                ))
            });
            answerer.send(lists, &values);
        }
        drop(stage);
        answerer.send(Ok(()), &[]);
    }
}

/// A failure to open a model is told to rank 0 when that asks, so that the job ends with one clear error.
pub(super) fn work(link: &'static Link, models: &[EngineBuilder]) -> Result<()> {
    let held: Result<Vec<Held>> = models.iter().map(Held::open).collect();
    let find = |model: Fingerprint| {
        let unlike = || Error::new(ErrorKind::BadFile, "its model file or its vkinfer is not the same as rank 0's");
        held.as_ref().map_err(Error::clone)?.iter().find(|own| own.fingerprint == model).ok_or_else(unlike)
    };
    let mut offered = std::collections::HashMap::new();
    std::thread::scope(|scope| {
        loop {
            let ((channel, request), floats) = wire::unpack(&link.receive(0, REQUESTS))
                .map_err(|refusal| Error::new(ErrorKind::Network, Fault::from(refusal)))?;
            let (answerer, refusal) = (Answerer { link, channel }, |error: Error| Refusal::Other(error.to_string()));
            match request {
                Request::Leave => return Ok(()),
                Request::Echo => answerer.send(Ok(()), &floats),
                Request::Survey { model } => {
                    let offers = find(model).and_then(|own| own.settings.own_situation(&own.model, true)).and_then(
                        |situation| {
                            let offers = situation.devices.iter().map(offer).collect::<Result<Vec<_>>>();
                            offered.insert(model, situation);
                            offers
                        },
                    );
                    answerer.send(offers.map_err(refusal), &[]);
                }
                Request::Open { model, device, order } => {
                    let (own, situation) = (find(model)?, &offered[&model]);
                    let device = (situation.devices[device].target, situation.backends[device].clone());
                    scope.spawn(move || own.serve(device, &order, answerer));
                }
            }
        }
    })
}
