#version 450
#extension GL_GOOGLE_include_directive : require

// Products for a few tokens. A workgroup is LANES rows wide, and its slices share out the length of those rows,
// because a matrix alone has too few rows to keep a card's memory busy.

#include "lib/product.glsl"

layout(constant_id = 3) const uint LANES = 64;
layout(constant_id = 4) const uint SLICES = 1;

const uint SUMS = ROWS * TOKENS;
shared float slice_sums[SLICES * SUMS * LANES];

uvec4 activations(uint first, uint index) { return prepared[first + index]; }

void main() {
    uint first_token = gl_WorkGroupID.y * TOKENS;
    if (first_token >= token_count) return;
    uint local_lane = gl_LocalInvocationID.x % LANES;
    uint slice = SLICES == 1 ? 0 : gl_LocalInvocationID.x / LANES;
    uint lane = gl_WorkGroupID.x * LANES % TILE_ROWS + local_lane;
    uint first_tile = gl_WorkGroupID.x * LANES / TILE_ROWS * ROWS;

    clear_sums();
    LOOP for (uint span = slice; span < spans; span += SLICES) {
        Scales scales[ROWS];
        UNROLL for (uint row = 0; row < ROWS; row++) scales[row] = load_scales(span_place(first_tile + row, span), lane);
        // One token unrolls the span, to have all of its loads in flight. More tokens have work to hide them behind.
        const uint TOGETHER = TOKENS == 1 ? SPAN_STEPS : 1;
        LOOP for (uint start = 0; start < SPAN_STEPS; start += TOGETHER) {
            UNROLL for (uint i = 0; i < TOGETHER; i++) {
                Step steps[ROWS];
                UNROLL for (uint row = 0; row < ROWS; row++)
                    steps[row] = load_step(span_place(first_tile + row, span), lane, scales[row], start + i);
                uint first = ((span * SPAN_STEPS + start + i) * pitch + first_token) * STEP_VECTORS;
                accumulate_block(steps, 0, first);
                accumulate_block(steps, 1, first);
            }
        }
    }

    if (SLICES > 1) {
        UNROLL for (uint i = 0; i < SUMS; i++) slice_sums[(slice * SUMS + i) * LANES + local_lane] = sums[i];
        barrier();
        if (slice != 0) return;
        LOOP for (uint other = 1; other < SLICES; other++) {
            UNROLL for (uint i = 0; i < SUMS; i++) sums[i] += slice_sums[(other * SUMS + i) * LANES + local_lane];
        }
    }
    UNROLL for (uint i = 0; i < SUMS; i++)
        store(first_tile + i / TOKENS, lane, first_token + i % TOKENS, sums[i], sums[(i + TOKENS) % SUMS]);
}
