//! What ranks say to each other: a line of JSON, and then floats. All ranks run the same version, so none of it is stable.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use vkinfer_gguf::Gguf;
use vkinfer_model::{Fault, Step};

use crate::backend::Order;

/// Of each tensor, from its middle row on.
const SAMPLED_BYTES: usize = 1024;

pub(super) type Fingerprint = [u8; 32];

#[derive(Deserialize, Serialize)]
pub(super) enum Request {
    /// Is answered with [`Offer`]s.
    Survey {
        model: Fingerprint,
    },
    /// Is answered with its own floats.
    Echo,
    /// Is answered with the bytes allocated. The channel is then the stage's, until it carries `None` for a [`Run`].
    Open {
        model: Fingerprint,
        device: usize,
        order: Order,
    },
    Leave,
}

/// Its floats are the activations, and then the step's extras. It is answered with shortlists and values.
#[derive(Deserialize, Serialize)]
pub(super) struct Run {
    pub segment: usize,
    pub step: Step,
    pub values: usize,
}

/// With each logit's bits, since JSON has no NaN.
pub(super) type Shortlists = Vec<Vec<(u32, u32)>>;

#[derive(Deserialize, Serialize)]
pub(super) struct Offer {
    pub id: String,
    pub name: String,
    pub memory: u64,
    pub reserve: u64,
    /// `None` for a processor.
    pub max_binding: Option<u64>,
    pub speeds: String,
}

#[derive(Deserialize, Serialize)]
pub(super) enum Refusal {
    OutOfMemory,
    Compile(String),
    Other(String),
}

impl From<Fault> for Refusal {
    fn from(fault: Fault) -> Refusal {
        match fault {
            Fault::OutOfMemory { .. } => Refusal::OutOfMemory,
            Fault::Compile(kernel) => Refusal::Compile(kernel),
            Fault::Device(cause) => Refusal::Other(cause),
        }
    }
}

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Fault {
        match refusal {
            Refusal::OutOfMemory => Fault::OutOfMemory { doing: "working for rank 0" },
            Refusal::Compile(kernel) => Fault::Compile(kernel),
            Refusal::Other(cause) => Fault::Device(cause),
        }
    }
}

pub(super) fn pack(message: &impl Serialize, floats: &[&[f32]]) -> Vec<u8> {
    let mut bytes = serde_json::to_vec(message).expect("no message has a map");
    bytes.push(b'\n');
    floats.iter().for_each(|floats| bytes.extend_from_slice(bytemuck::cast_slice(floats)));
    bytes
}

pub(super) fn unpack<T: DeserializeOwned>(bytes: &[u8]) -> Result<(T, Vec<f32>), Refusal> {
    let end = bytes.iter().position(|&byte| byte == b'\n').unwrap_or(0);
    let message = serde_json::from_slice(&bytes[..end]);
    let message =
        message.map_err(|error| Refusal::Other(format!("the ranks run different versions of vkinfer: {error}")))?;
    Ok((message, bytes[end + 1..].as_chunks().0.iter().map(|&word| f32::from_ne_bytes(word)).collect()))
}

/// Of this version, the file's metadata and tensor table, and a sample of each tensor. Reading it all would take minutes.
pub(super) fn fingerprint(file: &Gguf) -> Fingerprint {
    let mut hash = Sha256::new_with_prefix(env!("CARGO_PKG_VERSION"));
    file.headers().for_each(|header| hash.update(header));
    for tensor in file.tensors() {
        let rest = file.rows(tensor, tensor.rows() / 2..tensor.rows());
        hash.update(&rest[..rest.len().min(SAMPLED_BYTES)]);
    }
    file.release();
    hash.finalize().into()
}
