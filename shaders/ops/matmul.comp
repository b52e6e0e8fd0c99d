#version 450
#extension GL_GOOGLE_include_directive : require

// Products for many tokens. Each lane keeps a ROWS by TOKENS tile of sums in registers, and unpacks a weight once for
// all of those tokens. Tokens vary fastest across workgroups, so that they meet the same weights in the cache.

#include "lib/product.glsl"

// Whether activations pass through shared memory. Cards with scalar loads do better without.
layout(constant_id = 3) const bool STAGED = false;

const uint TILE_VECTORS = TOKENS * STEP_VECTORS;
// Two steps alternate, so that one barrier a step is enough.
shared uvec4 staged[STAGED ? 2 * TILE_VECTORS : 1];

uvec4 activations(uint first, uint index) { return STAGED ? staged[first + index] : prepared[first + index]; }

void main() {
    uint first_token = gl_WorkGroupID.x * TOKENS;
    if (first_token >= token_count) return;
    uint thread = gl_LocalInvocationID.x;
    uint lane = thread % TILE_ROWS;
    uint first_tile = (gl_WorkGroupID.y * gl_WorkGroupSize.x + thread) / TILE_ROWS * ROWS;

    clear_sums();
    LOOP for (uint span = 0; span < spans; span++) {
        Scales scales[ROWS];
        UNROLL for (uint row = 0; row < ROWS; row++) scales[row] = load_scales(span_place(first_tile + row, span), lane);
        LOOP for (uint index = 0; index < SPAN_STEPS; index++) {
            Step steps[ROWS];
            UNROLL for (uint row = 0; row < ROWS; row++)
                steps[row] = load_step(span_place(first_tile + row, span), lane, scales[row], index);
            uint step = span * SPAN_STEPS + index;
            uint first = (step * pitch + first_token) * STEP_VECTORS;
            if (STAGED) {
                uint home = step % 2 * TILE_VECTORS;
                for (uint i = thread; i < TILE_VECTORS; i += gl_WorkGroupSize.x) staged[home + i] = prepared[first + i];
                barrier();
                first = home;
            }
            accumulate_block(steps, 0, first);
            accumulate_block(steps, 1, first);
        }
    }

    const uint SUMS = ROWS * TOKENS;
    UNROLL for (uint i = 0; i < SUMS; i++)
        store(first_tile + i / TOKENS, lane, first_token + i % TOKENS, sums[i], sums[(i + TOKENS) % SUMS]);
}
