//! The kernels that a card gets without timing, for a layer 2048 wide.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use vkinfer_gguf::Format;
use vkinfer_model::program::{Blueprint, Program};
use vkinfer_model::synthetic::Shape;
use vkinfer_model::{CacheFormat, Capacity, Heads};
use vkinfer_vulkan::Card;
use vkinfer_vulkan::kernels::{self, Bucket, Dispatch, Kernel, Tuning};

use crate::assembly::HotLoop;

fn layer(card: &Card, format: Format, cache: CacheFormat) -> Result<(Program, Tuning)> {
    let heads = Heads { query: 16, kv: 4, size: 128 };
    let shape = Shape {
        hidden: 2048,
        feed_forward: 2048,
        heads,
        rope_dimensions: 128,
        vocabulary: 32000,
        ..Shape::awkward(format)
    };
    let model = shape.outline(|_| format)?;
    let blueprint = Blueprint::new(&model, Capacity { cache, ..Capacity::new(512, 4096, 8) }, card.target());
    Ok((blueprint.program(&[0..1, 1..3])?, Tuning::untimed(card.features, None).map_err(anyhow::Error::msg)?))
}

/// Attention's output projection, which is 2048 by 2048.
pub fn square_matmul(card: &Card, format: Format, rows: usize) -> Result<Dispatch> {
    let (program, tuning) = layer(card, format, CacheFormat::F16)?;
    Bucket::holding(&program, &tuning, rows, false).dispatches(&program.segments[0].layers).pop().context("no product")
}

/// All but the matmuls.
pub fn other_kernels(card: &Card) -> Result<BTreeSet<Kernel>> {
    let mut all = BTreeSet::new();
    for cache in [CacheFormat::F16, CacheFormat::Q8_0] {
        let (program, tuning) = layer(card, Format::Q4_K, cache)?;
        all.extend(kernels::needed(&program, &tuning).into_iter().filter(|kernel| !kernel.module.starts_with("mat")));
    }
    Ok(all)
}

/// Of a matmul, whose first constant is the size of its workgroups.
pub fn subgroups(card: &Card, dispatch: &Dispatch) -> u32 {
    dispatch.groups.iter().product::<u32>() * dispatch.kernel.constants[0].div_ceil(card.subgroup_size)
}

/// For an integer matmul of one token, where a dot is four weights. The third constant is the tokens.
pub fn instructions_per_weight(kernel: &Kernel, hot: HotLoop) -> Option<f64> {
    (hot.dots > 0 && kernel.constants[2] == 1).then(|| hot.instructions as f64 / (4 * hot.dots) as f64)
}
