use crate::{FeedForward, Linear, Mixer};

#[derive(Clone, Debug)]
pub struct Layer {
    pub mixer: Mixer,
    pub feed_forward: FeedForward,
    /// Whether the feed-forward reads the layer's input, as the mixer does, and not what the mixer has added to it.
    pub is_parallel: bool,
}

impl Layer {
    pub fn new(mixer: impl Into<Mixer>, feed_forward: impl Into<FeedForward>) -> Layer {
        Layer { mixer: mixer.into(), feed_forward: feed_forward.into(), is_parallel: false }
    }

    pub fn parallel(mixer: impl Into<Mixer>, feed_forward: impl Into<FeedForward>) -> Layer {
        Layer { is_parallel: true, ..Layer::new(mixer, feed_forward) }
    }

    pub fn linears(&self) -> Vec<&Linear> {
        [self.mixer.linears(), self.feed_forward.linears()].concat()
    }
}
