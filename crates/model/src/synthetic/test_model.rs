//! Small random models that need the same kernels as a real one.

use vkinfer_gguf::{Format, Gguf};

use super::copier::{Copier, LEAST_WIDTH};
use super::pool::Pool;
use crate::error::Result;
use crate::layout::TOP_K_WORDS;
use crate::{Layer, Model};

/// Two layers with the features, the formats and the heads of one of a model's.
#[derive(Clone, Copy)]
pub struct TestModel<'a> {
    pub model: &'a Model,
    pub layer: usize,
    /// Both are whole blocks of any format.
    pub hidden: usize,
    pub feed_forward: usize,
}

impl TestModel<'_> {
    pub fn build(self) -> Result<(Gguf, Model)> {
        self.generate(Some(1))
    }

    /// Without weights.
    pub fn outline(self) -> Result<Model> {
        Ok(self.generate(None)?.1)
    }

    fn generate(self, seed: Option<u64>) -> Result<(Gguf, Model)> {
        let TestModel { model, layer, hidden, feed_forward } = self;
        let (mut copier, real) = (
            Copier { pool: Pool::new(seed), hidden, feed_forward: Some(feed_forward), most_experts: usize::MAX },
            &model.layers[layer],
        );
        let first = copier.mixer(&model.layers[real.mixer.shares().unwrap_or(layer)].mixer);
        let mut layers = [first, copier.mixer(&real.mixer)].map({
            let feed_forward = copier.feed_forward(&real.feed_forward);
            move |mixer| Layer { is_parallel: real.is_parallel, ..Layer::new(mixer, feed_forward.clone()) }
        });
        // Rounding can tip a router's choice, unless it has exact weights and is the first to see the input.
        for (index, experts) in layers.iter_mut().filter_map(|layer| layer.feed_forward.experts.as_mut()).enumerate() {
            if index > 0 || experts.router.format() != Format::F32 {
                experts.router = copier.pool.blind(&experts.router);
            }
        }
        let vocabulary = model.vocabulary.min(TOP_K_WORDS + 55);
        let output = copier.linear(&model.output_layer.linear, hidden, vocabulary, 1);
        let (norm, mut pool) = (copier.input_norm(&model.output_layer.norm), copier.pool);
        let mut test_model =
            Model::plain("likeness", model.context, output.weight.clone(), layers.into(), norm, output);
        let table = [2 * LEAST_WIDTH, vocabulary];
        test_model.layer_embedding =
            model.layer_embedding.as_ref().map(|real| pool.tensor(&real.name, &table, real.format, (0.0, 0.1)));
        test_model.residual_scale = model.residual_scale;
        Ok((pool.finish()?, test_model))
    }
}
