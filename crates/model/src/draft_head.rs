//! Multi-token prediction: a few layers that guess the next tokens from the model's last hidden state.

use vkinfer_gguf::{Gguf, Tensor};

use crate::{Layer, Linear, LoadedNorm, Norm};

/// It belongs to the output layer's block, so it runs on the device that holds that.
#[derive(Clone, Debug)]
pub struct DraftHead {
    /// At most the model's.
    pub hidden: usize,
    /// `[vocabulary, the model's hidden]`, in the mapped file.
    pub embedding: Tensor,
    pub embedding_scale: f32,
    /// Of the embedding and of the hidden state. The host applies them.
    pub input_norms: Option<[Norm; 2]>,
    /// From both of those side by side to the head's residual.
    pub projection: Linear,
    /// Either they have KV caches of their own, or they all read the model's.
    pub layers: Vec<Layer>,
    pub norm: Norm,
    /// `None` if it uses the model's output matrix.
    pub output: Option<Linear>,
    /// Makes the hidden state for the next guess. Without it, that is the normalised residual.
    pub post_projection: Option<Linear>,
}

impl DraftHead {
    /// Such a head must read every token of a text. The other kind guesses from the last token alone, and its row has
    /// the position of the token before that.
    pub fn has_kv_cache(&self) -> bool {
        self.layers.iter().any(|layer| layer.mixer.shares().is_none())
    }

    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        let ends = [&self.projection].into_iter().chain(&self.output).chain(&self.post_projection);
        ends.chain(self.layers.iter().flat_map(Layer::linears))
    }

    /// Adds one row of a batch's extras: a token's embedding, and the hidden state that came before the token.
    /// `norms` are [`DraftHead::input_norms`].
    pub fn append_input(
        &self,
        file: &Gguf,
        norms: Option<&[LoadedNorm; 2]>,
        token: u32,
        state: &[f32],
        out: &mut Vec<f32>,
    ) {
        let (start, token) = (out.len(), token as usize);
        out.resize(start + state.len(), 0.0);
        out.extend(state);
        let (embedding, state) = out[start..].split_at_mut(state.len());
        self.embedding.format.decode(file.rows(&self.embedding, token..token + 1), embedding);
        embedding.iter_mut().for_each(|value| *value *= self.embedding_scale);
        if let Some([of_embedding, of_state]) = norms {
            of_embedding.apply(embedding);
            of_state.apply(state);
        }
    }
}
