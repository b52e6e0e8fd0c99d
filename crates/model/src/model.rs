use vkinfer_gguf::{Gguf, Tensor};

use crate::{Attention, Capacity, FeedForward, Linear, Mixer, Norm, Step};

/// A transformer, described from a file's header alone. Every shape in it has been checked against the others.
#[derive(Clone, Debug)]
pub struct Model {
    pub architecture: String,
    pub hidden: usize,
    pub vocabulary: usize,
    /// The context that the model was trained for.
    pub context: usize,
    /// `[vocabulary, hidden]`. It is read from the mapped file, so it takes no device memory.
    pub embedding: Tensor,
    pub embedding_scale: f32,
    /// `[vocabulary, layers, width]`, for layers with an input of their own. It too stays in the file.
    pub layer_embedding: Option<Tensor>,
    /// Multiplies what each half of a layer adds to the residual.
    pub residual_scale: f32,
    pub layers: Vec<Layer>,
    pub head: Head,
    /// Whether it is one member's share of a model. Its branches then give their sums, and add nothing to the residual.
    pub is_member: bool,
}

#[derive(Clone, Debug)]
pub struct Layer {
    pub mixer: Mixer,
    pub feed_forward: FeedForward,
}

#[derive(Clone, Debug)]
pub struct Head {
    pub norm: Norm,
    pub output: Linear,
    /// These two keep the logits' order, so stages leave them to [`Head::finish`].
    pub scale: f32,
    pub cap: Option<f32>,
}

/// The smallest piece that can be placed on a device. Units `2 l` and `2 l + 1` are layer `l`; the head is last.
#[derive(Clone, Copy, Debug)]
pub enum Unit<'a> {
    Mixer(&'a Mixer),
    FeedForward(&'a FeedForward),
    Head(&'a Head),
}

impl Layer {
    pub fn new(mixer: impl Into<Mixer>, feed_forward: impl Into<FeedForward>) -> Layer {
        Layer { mixer: mixer.into(), feed_forward: feed_forward.into() }
    }

    pub fn linears(&self) -> Vec<&Linear> {
        [self.mixer.linears(), self.feed_forward.linears()].concat()
    }
}

impl Head {
    /// Scales and caps logits that a stage gave. One that is not finite stays so.
    pub fn finish<'a>(&self, logits: impl Iterator<Item = &'a mut f32>) {
        match self.cap {
            Some(cap) => logits
                .filter(|logit| logit.is_finite())
                .for_each(|logit| *logit = cap * (*logit * self.scale / cap).tanh()),
            None if self.scale != 1.0 => logits.for_each(|logit| *logit *= self.scale),
            None => {}
        }
    }
}

impl Unit<'_> {
    pub fn cache_bytes(self, capacity: Capacity) -> u64 {
        if let Unit::Mixer(mixer) = self { mixer.cache_bytes(capacity).iter().sum() } else { 0 }
    }

    pub fn has_experts(self) -> bool {
        matches!(self, Unit::FeedForward(FeedForward { experts: Some(_), .. }))
    }
}

impl Model {
    /// With none of the scales that a few families have.
    pub fn plain(
        architecture: &str,
        context: usize,
        embedding: Tensor,
        layers: Vec<Layer>,
        norm: Norm,
        output: Linear,
    ) -> Model {
        Model {
            architecture: architecture.into(),
            hidden: embedding.columns(),
            vocabulary: embedding.rows(),
            context,
            embedding,
            embedding_scale: 1.0,
            layer_embedding: None,
            residual_scale: 1.0,
            layers,
            head: Head { norm, output, scale: 1.0, cap: None },
            is_member: false,
        }
    }

    pub fn unit_count(&self) -> usize {
        2 * self.layers.len() + 1
    }

    /// Those of the layers, then the head's.
    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.layers.iter().flat_map(Layer::linears).chain([&self.head.output])
    }

    pub fn weight_bytes(&self) -> u64 {
        self.linears().map(Linear::bytes).sum()
    }

    pub fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.layers.iter().filter_map(|layer| layer.mixer.attention())
    }

    pub fn window(&self) -> Option<usize> {
        self.attentions().find_map(|attention| attention.window)
    }

    pub fn is_recurrent(&self) -> bool {
        self.attentions().count() < self.layers.len()
    }

    pub fn has_experts(&self) -> bool {
        self.layers.iter().any(|layer| layer.feed_forward.experts.is_some())
    }

    pub fn unit(&self, index: usize) -> Unit<'_> {
        match self.layers.get(index / 2) {
            Some(layer) if index.is_multiple_of(2) => Unit::Mixer(&layer.mixer),
            Some(layer) => Unit::FeedForward(&layer.feed_forward),
            None => Unit::Head(&self.head),
        }
    }

    /// The units that must be on one device, because later layers read an earlier one's cache. Usually none.
    pub fn inseparable(&self) -> std::ops::Range<usize> {
        let sharers =
            || self.layers.iter().enumerate().filter_map(|(index, layer)| Some((layer.mixer.shares()?, index)));
        sharers().min().zip(sharers().next_back()).map_or(0..0, |((first, _), (_, last))| 2 * first..2 * last + 1)
    }

    /// Floats in a row of [`Step::extras`].
    pub fn extras_width(&self) -> usize {
        self.layer_embedding.as_ref().map_or(0, |table| self.hidden + table.columns())
    }

    /// Returns the `[rows, hidden]` input of the first layer, and fills the step's extras.
    /// Its tokens are below `vocabulary`.
    pub fn embed(&self, file: &Gguf, step: &mut Step) -> Vec<f32> {
        let append = |values: &mut Vec<f32>, table: &Tensor, token: u32, scale: f32| {
            let (start, token) = (values.len(), token as usize);
            values.resize(start + table.columns(), 0.0);
            table.format.decode(file.rows(table, token..token + 1), &mut values[start..]);
            values[start..].iter_mut().for_each(|value| *value *= scale);
        };
        let mut values = Vec::with_capacity(step.tokens.len() * self.hidden);
        step.extras.clear();
        for &token in &step.tokens {
            append(&mut values, &self.embedding, token, self.embedding_scale);
            if let Some(table) = &self.layer_embedding {
                step.extras.extend(&values[values.len() - self.hidden..]);
                append(&mut step.extras, table, token, ((table.columns() / self.layers.len()) as f32).sqrt());
            }
        }
        values
    }
}
