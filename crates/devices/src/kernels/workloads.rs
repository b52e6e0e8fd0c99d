//! Which of a sample's layers each job is timed on, and with which pass.

use std::cmp::Reverse;

use vkinfer_model::program::{Blueprint, Program, Target};
use vkinfer_model::{Block, CacheFormat, Capacity, Fault, Model};
use vkinfer_vulkan::kernels::{DEEP_TOKENS, Job};

use super::{Trial, unbuildable};

/// Jobs that are timed on one stage.
pub(super) struct Workload {
    capacity: Capacity,
    /// Each block runs as a segment.
    blocks: Vec<usize>,
    pub trials: Vec<(Job, Trial)>,
}

/// The first blocks, until what a pass reads of them comes to `bytes`.
fn first_blocks(mut blocks: Vec<usize>, bytes: u64, bytes_of: impl Fn(usize) -> u64) -> Vec<usize> {
    let mut total = 0;
    blocks.retain(|&block| {
        let is_wanted = total < bytes;
        total += bytes_of(block);
        is_wanted
    });
    blocks
}

impl Workload {
    /// One for all but experts, with many short sequences; one for experts; and one for attention, with a long sequence.
    /// In each, what is read comes to `bytes` if the sample has that much.
    pub fn all(sample: &Model, cache: CacheFormat, is_software: bool, bytes: u64) -> [Workload; 3] {
        let (rows, short, deep) = if is_software { (64, 128, DEEP_TOKENS) } else { (256, 448, 16384) };
        let decoding = |sequences, depth| Trial { sequences, tokens: 1, depth };
        let prefill = |depth| Trial { sequences: 1, tokens: rows, depth };
        let [many, long] = [(short, 16), (deep, 1)]
            .map(|(depth, sequences)| Capacity { cache, ..Capacity::new(rows, depth + 64, sequences) });
        let (experts, others): (Vec<_>, _) =
            (0..2 * sample.layers.len()).partition(|&block| sample.block(block).has_experts());
        let expert_bytes =
            |block: usize| sample.layers[block / 2].feed_forward.linears().iter().map(|linear| linear.bytes()).sum();
        let mut attentions = others.clone();
        attentions.retain(|&block| matches!(sample.block(block), Block::Mixer(mixer) if mixer.attention().is_some()));
        attentions.sort_by_key(|&block| Reverse(sample.block(block).cache_bytes(long)));
        // A block that is repeated gets its own KV cache.
        let attentions = attentions.repeat(2);
        [
            Workload {
                capacity: many,
                blocks: others,
                trials: vec![
                    (Job::Decode, decoding(1, 0)),
                    (Job::ShortAttention, decoding(1, short)),
                    (Job::Prefill, prefill(0)),
                    (Job::FloatPrefill, prefill(0)),
                    (Job::DeltaNetPrefill, prefill(0)),
                    (Job::SmallBatch, decoding(4, 0)),
                    (Job::LargeBatch, decoding(16, 0)),
                    (Job::BatchAttention, decoding(16, short)),
                ],
            },
            Workload {
                capacity: many,
                blocks: first_blocks(experts, bytes, expert_bytes),
                trials: vec![
                    (Job::ExpertDecode, decoding(1, 0)),
                    (Job::ExpertPrefill, prefill(0)),
                    (Job::ExpertBatch, decoding(16, 0)),
                ],
            },
            Workload {
                capacity: long,
                blocks: first_blocks(attentions, bytes, |block| sample.block(block).cache_bytes(long)),
                trials: vec![(Job::DeepAttention, decoding(1, deep)), (Job::PrefillAttention, prefill(deep / 8))],
            },
        ]
    }

    pub fn program(&self, sample: &Model, target: Target) -> Result<Program, Fault> {
        let ranges = Vec::from_iter(self.blocks.iter().map(|&block| block..block + 1));
        Blueprint::new(sample, self.capacity, target).program(&ranges).map_err(unbuildable)
    }

    /// Drops blocks until it fits, but keeps a layer. If that is too much, or it has no blocks, it loses its trials.
    pub fn fit(&mut self, sample: &Model, target: Target, room: u64) {
        while !self.trials.is_empty() {
            match self.program(sample, target) {
                Ok(program) if program.bytes() <= room && !self.blocks.is_empty() => return,
                _ if self.blocks.len() > 2 => drop(self.blocks.pop()),
                _ => self.trials.clear(),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use vkinfer_gguf::Format;
    use vkinfer_model::Heads;
    use vkinfer_model::program::Content;
    use vkinfer_model::synthetic::{Sample, Shape, Style};

    use super::*;

    const BYTES: u64 = 256 << 20;
    const TARGET: Target = Target::device(1 << 30);

    #[test]
    fn each_job_has_the_models_shapes_and_outgrows_a_cards_cache() {
        let heads = Heads { query: 32, kv: 4, size: 128 };
        for (style, feed_forward, experts) in
            [(Style::Llama, 8192, None), (Style::Qwen3, 768, Some((128, 8))), (Style::Qwen35, 2048, Some((256, 8)))]
        {
            let shape =
                Shape { style, layers: 48, hidden: 2048, feed_forward, heads, experts, ..Shape::awkward(Format::Q4_K) };
            let model = shape.outline(|_| Format::Q4_K).unwrap();
            let sample = Sample { model: &model, bytes: BYTES, widths: None }.outline().unwrap();
            let shapes = |model: &Model| -> BTreeSet<_> {
                let linears = model.layers.iter().flat_map(|layer| layer.linears());
                linears
                    .filter(|linear| linear.format() == Format::Q4_K)
                    .map(|linear| (linear.inputs(), linear.outputs()))
                    .collect()
            };
            assert_eq!(shapes(&sample), shapes(&model), "{style:?}");

            let [mut layers, routed, deep] = Workload::all(&sample, CacheFormat::F16, false, BYTES);
            let bytes = |workload: &Workload, is_counted: fn(&Content) -> bool| -> u64 {
                let buffers = workload.program(&sample, TARGET).unwrap().buffers;
                buffers.iter().filter(|buffer| is_counted(&buffer.content)).map(|buffer| buffer.bytes).sum()
            };
            let weights = |workload| bytes(workload, |content| matches!(content, Content::Matrix(_)));
            assert!((BYTES..2 * BYTES).contains(&weights(&layers)), "{style:?}");
            assert_eq!((BYTES..2 * BYTES).contains(&weights(&routed)), experts.is_some(), "{style:?}");
            assert!(bytes(&deep, |content| matches!(content, Content::State)) >= BYTES, "{style:?}");

            layers.fit(&sample, TARGET, BYTES);
            assert!(!layers.trials.is_empty() && layers.program(&sample, TARGET).unwrap().bytes() <= BYTES);
            layers.fit(&sample, TARGET, 1 << 20);
            assert!(layers.trials.is_empty());
        }
    }
}
