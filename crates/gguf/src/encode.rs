//! The formats that conversion can write.

use half::f16;

use crate::Format;

/// Appends the encoding of a whole number of blocks.
pub type Encoder = fn(&[f32], &mut Vec<u8>);

pub fn encoder(format: Format) -> Option<Encoder> {
    match format {
        Format::F32 => Some(|values, out| out.extend(values.iter().flat_map(|value| value.to_le_bytes()))),
        Format::F16 => Some(|values, out| out.extend(values.iter().flat_map(|&v| f16::from_f32(v).to_le_bytes()))),
        Format::Q8_0 => Some(q8_0),
        Format::Q4_0 => Some(q4_0),
        _ => None,
    }
}

/// Writes the scale that maps the block's largest value, with its sign, through `scale_of`, and returns its inverse.
fn push_scale(block: &[f32], scale_of: impl Fn(f32) -> f32, out: &mut Vec<u8>) -> f32 {
    let extreme = block.iter().fold(0.0f32, |best, &value| if value.abs() > best.abs() { value } else { best });
    let scale = scale_of(extreme);
    out.extend(f16::from_f32(scale).to_le_bytes());
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

fn q8_0(values: &[f32], out: &mut Vec<u8>) {
    for block in values.chunks_exact(32) {
        let inverse = push_scale(block, |extreme| extreme.abs() / 127.0, out);
        out.extend(block.iter().map(|value| (value * inverse).round() as i8 as u8));
    }
}

fn q4_0(values: &[f32], out: &mut Vec<u8>) {
    for block in values.chunks_exact(32) {
        // The range is -8 to 7, so the largest value takes the longer side.
        let inverse = push_scale(block, |extreme| extreme / -8.0, out);
        let nibble = |value: f32| ((value * inverse + 8.5) as u8).min(15);
        out.extend((0..16).map(|i| nibble(block[i]) | nibble(block[i + 16]) << 4));
    }
}
