//! The cache is `[page, kv head, token]` of heads. A head is halves, or its bytes and then their scales.

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use vkinfer_gguf::Format;
use vkinfer_gguf::blocks::f16_to_f32;
use vkinfer_model::layout::BLOCK_LEN;
use vkinfer_model::{CacheFormat, Heads, PAGE_TOKENS};

use crate::simd::Simd;

/// Where a head's bytes for a cache slot start.
pub(crate) fn start(format: CacheFormat, heads: Heads, slot: usize, head: usize) -> usize {
    ((slot / PAGE_TOKENS * heads.kv + head) * PAGE_TOKENS + slot % PAGE_TOKENS) * format.head_bytes(heads.size)
}

/// Stores one token's keys or values, which are within the range of `f16`.
pub(crate) fn store(format: CacheFormat, heads: Heads, slot: usize, values: &[f32], cache: &mut [u8]) {
    for (head, values) in values.chunks(heads.size).enumerate() {
        let out = &mut cache[start(format, heads, slot, head)..][..format.head_bytes(heads.size)];
        match format {
            CacheFormat::F16 => {
                bytemuck::cast_slice_mut::<_, u16>(out).reinterpret_cast_mut::<f16>().convert_from_f32_slice(values)
            }
            CacheFormat::Q8_0 => quantise(values, out),
        }
    }
}

fn quantise(values: &[f32], out: &mut [u8]) {
    let (quants, scales) = out.split_at_mut(values.len());
    for ((values, quants), bytes) in
        values.chunks(BLOCK_LEN).zip(quants.chunks_mut(BLOCK_LEN)).zip(scales.as_chunks_mut().0)
    {
        let scale = f16::from_f32(values.iter().fold(0.0f32, |largest, value| largest.max(value.abs())) / 127.0);
        *bytes = scale.to_le_bytes();
        let inverse = if scale == f16::ZERO { 0.0 } else { scale.to_f32().recip() };
        quants
            .iter_mut()
            .zip(values)
            .for_each(|(quant, value)| *quant = (value * inverse).round_ties_even() as i8 as u8);
    }
}

/// Fills `values` with whole heads from the start of `bytes`.
#[inline(always)]
pub(crate) fn widen(simd: impl Simd, format: CacheFormat, size: usize, bytes: &[u8], values: &mut [f32]) {
    if format == CacheFormat::F16 {
        return simd.widen(Format::F16, &bytes[..2 * values.len()], values);
    }
    for (values, head) in values.chunks_exact_mut(size).zip(bytes.chunks_exact(format.head_bytes(size))) {
        let (quants, scales) = head.split_at(size);
        let blocks = values.as_chunks_mut::<BLOCK_LEN>().0.iter_mut().zip(quants.as_chunks::<BLOCK_LEN>().0);
        for ((values, quants), &scale) in blocks.zip(scales.as_chunks().0) {
            let scale = f16_to_f32(u16::from_le_bytes(scale));
            values.iter_mut().zip(quants).for_each(|(value, &quant)| *value = scale * f32::from(quant as i8));
        }
    }
}
