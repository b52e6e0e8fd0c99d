//! The work in a model's blocks, whatever the device.

use vkinfer_gguf::Format;
use vkinfer_model::program::{Op, Target, dispatch_count};
use vkinfer_model::{CacheFormat, Heads};

#[derive(PartialEq)]
pub(crate) struct Weights {
    pub format: Format,
    /// Of one expert.
    bytes: f64,
    experts: f64,
    used: f64,
}

impl Weights {
    /// How many experts a batch is expected to reach, if tokens choose evenly. A dense matrix is one.
    pub fn reached(&self, rows: usize) -> f64 {
        self.experts * (1.0 - (1.0 - self.used / self.experts).powi(rows as i32))
    }

    /// How many experts it is one of, unless it is dense.
    pub fn choices(&self) -> Option<f64> {
        Some(self.experts).filter(|&experts| experts > 1.0)
    }

    pub fn bytes_read(&self, rows: usize) -> f64 {
        self.bytes * self.reached(rows)
    }
}

#[derive(Default, PartialEq)]
pub(crate) struct BlockWork {
    pub weights: Vec<Weights>,
    /// Multiply-adds for each token.
    pub multiply_adds: f64,
    /// Bytes in and out of its matmuls for each token.
    pub matmul_traffic: f64,
    pub dispatches: f64,
    pub is_output_layer: bool,
    /// With the size of its keys, and its window.
    attention: Option<(Heads, usize, Option<usize>)>,
    state_floats: f64,
}

/// The work of each of a model's blocks. Most are alike, so a time is worked out once for each kind.
#[derive(Default)]
pub(crate) struct ModelWork {
    kinds: Vec<BlockWork>,
    /// For each block, its index in `kinds`.
    blocks: Vec<usize>,
}

impl ModelWork {
    pub fn of(blocks: &[Vec<Op>]) -> ModelWork {
        let mut model = ModelWork::default();
        for (index, ops) in blocks.iter().enumerate() {
            let work = BlockWork { is_output_layer: index + 1 == blocks.len(), ..BlockWork::of(ops) };
            let known = model.kinds.iter().position(|kind| *kind == work);
            model.blocks.push(known.unwrap_or(model.kinds.len()));
            model.kinds.extend(known.is_none().then_some(work));
        }
        model
    }

    pub fn block(&self, index: usize) -> &BlockWork {
        &self.kinds[self.blocks[index]]
    }

    pub fn per_block<T: Copy>(&self, figure: impl Fn(&BlockWork) -> T) -> impl ExactSizeIterator<Item = T> {
        let figures = Vec::from_iter(self.kinds.iter().map(figure));
        self.blocks.iter().map(move |&kind| figures[kind])
    }
}

impl BlockWork {
    fn of(ops: &[Op]) -> BlockWork {
        let (mut work, mut used) = (BlockWork { dispatches: dispatch_count(ops) as f64, ..BlockWork::default() }, 1.0);
        for op in ops {
            if op.leaves_slots() {
                used = 1.0;
            }
            match op {
                Op::Matmul(op) => {
                    let (matrix, experts) = (&op.matrix, op.matrix.experts() as f64);
                    work.weights.push(Weights {
                        format: matrix.format(),
                        bytes: matrix.bytes(Target::Host) as f64 / experts,
                        experts,
                        used,
                    });
                    work.multiply_adds += used * matrix.weights() as f64;
                    work.matmul_traffic += used * ((matrix.rows.len() + matrix.columns()) * matrix.depth() * 4) as f64;
                }
                Op::Attend(op) => {
                    let key_size = op.latent.map_or(op.heads.size, |latent| latent.key_size);
                    work.attention = Some((op.heads, key_size, op.cache.window.map(|window| window.tokens)));
                }
                Op::Scan(op) => work.state_floats = op.heads.state_floats().iter().sum::<usize>() as f64,
                Op::Route(op) => used = op.used as f64,
                Op::SplitHeads(heads) => used = *heads as f64,
                Op::Combine(_) | Op::Convolve(_) | Op::Rowwise(_) => {}
                Op::Normalize(_) | Op::Quantize(_) | Op::Rope(_) | Op::GatedNorm(_) => {}
                Op::Copy { .. } | Op::AllReduce { .. } => {}
            }
        }
        work
    }

    /// For a token at this depth: the bytes of KV cache or state that it moves, and its multiply-adds with them.
    pub fn mixing(&self, depth: f64, cache: CacheFormat) -> (f64, f64) {
        // The state is read and written, and each value of it is multiplied four times.
        let Some((heads, key_size, window)) = self.attention else {
            return (8.0 * self.state_floats, 4.0 * self.state_floats);
        };
        let seen = window.map_or(depth, |tokens| depth.min(tokens as f64));
        let bytes = heads.kv * (cache.keys.head_bytes(key_size) + cache.values.head_bytes(heads.size));
        // Latent attention scores a token by its value as well as by its smaller key.
        let scoring = if key_size == heads.size { key_size } else { key_size + heads.size };
        (seen * bytes as f64, seen * (heads.query * (scoring + heads.size)) as f64)
    }
}
