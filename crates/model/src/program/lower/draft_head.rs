//! A draft head becomes one more segment of the program that has the output layer.

use super::{Lowering, is_exact};
use crate::DraftHead;
use crate::error::Result;
use crate::program::{Epilogue, Matmul, Op, OutputOps, Segment};

impl Lowering<'_> {
    /// Follows the output layer's block, whose allocations it extends. `model_output` are that block's operations.
    pub(in crate::program) fn draft_head(&mut self, head: &DraftHead, model_output: &[Op]) -> Result<Segment> {
        let (model, capacity, residual) = (self.blueprint.model, self.blueprint.capacity, self.scratch.residual);
        let (extras, mut layers) = (self.scratch.extras.unwrap_or(residual), Vec::new());
        (self.rows, self.hidden) = (capacity.rows, head.hidden);

        let input = self.quantize(extras, 2 * model.hidden, &head.projection)?;
        self.matmul(input, &[&head.projection], Epilogue::Store, (residual, head.hidden, 0))?;
        layers.extend(self.end_block());
        for (index, layer) in (model.layers.len()..).zip(&head.layers) {
            self.mixer(&layer.mixer, index)?;
            layers.extend(self.end_block());
            self.feed_forward(&layer.feed_forward, index)?;
            layers.extend(self.end_block());
        }
        // The extras have been read by now, and have room for the next hidden state.
        if let Some(linear) = &head.post_projection {
            let input = self.normalize(&head.norm, is_exact(linear))?;
            self.matmul(input, &[linear], Epilogue::Store, (extras, model.hidden, 0))?;
            layers.extend(self.end_block());
        }

        self.rows = capacity.output_rows();
        let logits = match &head.output {
            Some(linear) => self.project(&head.norm, &[linear])?,
            None => {
                let output = self.floats(model.vocabulary)?;
                let input = self.normalize(&head.norm, is_exact(&model.output_layer.linear))?;
                let matmuls = model_output.iter().filter_map(Op::as_matmul);
                self.ops.extend(matmuls.map(|matmul| Op::Matmul(Matmul { input, output, ..matmul.clone() })));
                output
            }
        };
        Ok(Segment {
            blocks: model.block_count()..model.block_count(),
            inputs: Vec::new(),
            results: vec![if head.post_projection.is_some() { extras } else { residual }],
            extras_width: 2 * model.hidden,
            layers,
            output: Some(OutputOps { ops: self.end_block(), logits, top_k: None }),
        })
    }
}
