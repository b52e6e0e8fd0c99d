//! Models with random weights, made in memory, for checking a backend against the reference.

use std::io::Write;

use vkinfer_gguf::blocks::Block;
use vkinfer_gguf::{Entry, Format, Gguf, Writer, with_block};

use crate::error::Result;
use crate::{Heads, Model};

#[derive(Clone, Debug)]
pub struct Shape {
    pub architecture: &'static str,
    pub layers: usize,
    pub hidden: usize,
    pub feed_forward: usize,
    pub heads: Heads,
    pub rope_dimensions: usize,
    pub vocabulary: usize,
    pub format: Format,
    /// For the value and up matrices. Differing from `format`, it keeps them from being joined to their neighbours.
    pub second_format: Format,
    pub biases: bool,
    pub context: usize,
}

impl Shape {
    /// Sizes that fill no tile, step or workgroup evenly, as far as the format's blocks allow.
    pub fn awkward(format: Format) -> Shape {
        let (hidden, feed_forward, heads) = match format.block_len() {
            1 => (100, 172, Heads { query: 3, kv: 1, size: 24 }),
            32 => (160, 352, Heads { query: 6, kv: 2, size: 48 }),
            _ => (768, 1280, Heads { query: 4, kv: 2, size: 64 }),
        };
        Shape {
            architecture: "llama",
            layers: 1,
            hidden,
            feed_forward,
            heads,
            rope_dimensions: heads.size,
            vocabulary: 203,
            format,
            second_format: format,
            biases: false,
            context: 8192,
        }
    }

    pub fn build(&self, seed: u64) -> Result<(Gguf, Model)> {
        self.generate(self.tensors(), seed)
    }

    /// With a head of its own, and each matrix in the format that `format_of` gives for its name.
    pub fn build_mixed(&self, seed: u64, format_of: impl Fn(&str) -> Format) -> Result<(Gguf, Model)> {
        self.generate(self.mixed_tensors(format_of), seed)
    }

    fn generate(&self, tensors: Vec<(String, Vec<usize>, Format)>, seed: u64) -> Result<(Gguf, Model)> {
        let writer = self.writer(&tensors);
        let (mut bytes, mut rng) = (Vec::new(), fastrand::Rng::with_seed(seed));
        let written = writer.write(&mut bytes, |index, out| {
            let (name, shape, format) = &tensors[index];
            out.write_all(&random_tensor(&mut rng, name, shape, *format))
        });
        written.map_err(vkinfer_gguf::Error::from)?;
        let file = Gguf::from_bytes(bytes)?;
        let model = Model::from_header(&file)?;
        Ok((file, model))
    }

    /// As [`Shape::build_mixed`], without the weights.
    pub fn outline(&self, format_of: impl Fn(&str) -> Format) -> Result<Model> {
        let (header, file_bytes) = self.writer(&self.mixed_tensors(format_of)).header();
        Model::from_header(&Gguf::from_header(header, file_bytes)?)
    }

    fn mixed_tensors(&self, format_of: impl Fn(&str) -> Format) -> Vec<(String, Vec<usize>, Format)> {
        let mut tensors = self.tensors();
        tensors.push(("output.weight".into(), vec![self.hidden, self.vocabulary], self.format));
        tensors
            .iter_mut()
            .filter(|(_, shape, _)| shape.len() == 2)
            .for_each(|(name, _, format)| *format = format_of(name));
        tensors
    }

    fn writer(&self, tensors: &[(String, Vec<usize>, Format)]) -> Writer {
        let mut writer = Writer::default();
        tensors.iter().for_each(|(name, shape, format)| writer.declare(name, shape, *format));
        writer.set("general.architecture", Entry::String(self.architecture.into()));
        let sizes = [
            ("block_count", self.layers),
            ("context_length", self.context),
            ("embedding_length", self.hidden),
            ("feed_forward_length", self.feed_forward),
            ("attention.head_count", self.heads.query),
            ("attention.head_count_kv", self.heads.kv),
            ("attention.key_length", self.heads.size),
            ("rope.dimension_count", self.rope_dimensions),
        ];
        for (key, size) in sizes {
            writer.set(format!("{}.{key}", self.architecture), Entry::Integer(size as u32));
        }
        writer.set(format!("{}.attention.layer_norm_rms_epsilon", self.architecture), Entry::Float(1e-5));
        writer
    }

    fn tensors(&self) -> Vec<(String, Vec<usize>, Format)> {
        let Shape { hidden, feed_forward, heads, format, second_format, .. } = *self;
        let mut matrices = vec![("token_embd".to_owned(), [hidden, self.vocabulary], format)];
        let mut norms = vec![("output_norm".to_owned(), hidden)];
        for layer in 0..self.layers {
            let own = |name: &str| format!("blk.{layer}.{name}");
            matrices.extend([
                (own("attn_q"), [hidden, heads.query_width()], format),
                (own("attn_k"), [hidden, heads.kv_width()], format),
                (own("attn_v"), [hidden, heads.kv_width()], second_format),
                (own("attn_output"), [heads.query_width(), hidden], format),
                (own("ffn_gate"), [hidden, feed_forward], format),
                (own("ffn_up"), [hidden, feed_forward], second_format),
                (own("ffn_down"), [feed_forward, hidden], format),
            ]);
            norms.extend([(own("attn_norm"), hidden), (own("ffn_norm"), hidden)]);
            if self.architecture == "qwen3" {
                norms.extend([(own("attn_q_norm"), heads.size), (own("attn_k_norm"), heads.size)]);
            }
        }
        let mut tensors = Vec::new();
        for (name, shape, format) in matrices {
            tensors.push((format!("{name}.weight"), shape.to_vec(), format));
            if self.biases {
                tensors.push((format!("{}.bias", name.replace("token_embd", "output")), vec![shape[1]], Format::F32));
            }
        }
        tensors.extend(norms.into_iter().map(|(name, width)| (format!("{name}.weight"), vec![width], Format::F32)));
        tensors
    }
}

/// Matrices are scaled so that their outputs are about as large as their inputs.
fn random_tensor(rng: &mut fastrand::Rng, name: &str, shape: &[usize], format: Format) -> Vec<u8> {
    let len = shape.iter().product();
    let spread = if shape.len() == 1 { 0.3 } else { (shape[0] as f32).sqrt().recip() };
    let mean = if name.contains("norm") { 1.0 } else { 0.0 };
    with_block!(format, B => random_blocks::<B>(rng, format, len, spread), float => {
        let mut bytes = Vec::with_capacity(format.bytes(len));
        for value in (0..len).map(|_| mean + (rng.f32() - 0.5) * 12f32.sqrt() * spread) {
            match format {
                Format::F16 => bytes.extend(half::f16::from_f32(value).to_le_bytes()),
                Format::BF16 => bytes.extend(half::bf16::from_f32(value).to_le_bytes()),
                _ => bytes.extend(value.to_le_bytes()),
            }
        }
        bytes
    })
}

/// Random bits everywhere but in the factors, so that every bit pattern of quants and scales occurs.
fn random_blocks<B: Block>(rng: &mut fastrand::Rng, format: Format, len: usize, spread: f32) -> Vec<u8> {
    let mut bytes = vec![0; format.bytes(len)];
    rng.fill(&mut bytes);
    let set_factors = |block: &mut [u8], factors: [f32; 2]| {
        for (&at, factor) in B::FACTORS.iter().zip(factors) {
            block[at..at + 2].copy_from_slice(&half::f16::from_f32(factor).to_le_bytes());
        }
    };
    let mut moment = |factors: [f32; 2], power: i32| {
        let mut sample = vec![0.0; len.min(1 << 14)];
        let sample_bytes = &mut bytes[..format.bytes(sample.len())];
        sample_bytes.chunks_exact_mut(B::BYTES).for_each(|block| set_factors(block, factors));
        format.decode(sample_bytes, &mut sample);
        sample.iter().map(|value| value.powi(power)).sum::<f32>() / sample.len() as f32
    };
    // As in trained weights, offsets centre the values. Otherwise all rows are nearly parallel.
    let offset = if B::HAS_OFFSET { -moment([1.0, 0.0], 1) / moment([0.0, 1.0], 1) } else { 0.0 };
    let size = spread / moment([1.0, offset], 2).sqrt();
    for block in bytes.chunks_exact_mut(B::BYTES) {
        let scale = size * (0.5 + rng.f32()) * if rng.bool() { 1.0 } else { -1.0 };
        set_factors(block, [scale, scale * offset * (0.9 + 0.2 * rng.f32())]);
    }
    bytes
}
