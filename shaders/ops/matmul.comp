#version 450
#extension GL_GOOGLE_include_directive : require
#if FORM == 4
#extension GL_EXT_integer_dot_product : require
#elif FORM == 2
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#endif

// Products for many tokens. Each lane keeps a ROWS by TOKENS tile of sums in registers, and unpacks a weight once for
// all of those tokens. Tokens vary fastest across workgroups, so that they meet the same weights in the cache.

#define OWN_CONSTANTS 5
#include "lib/product.glsl"
#include "lib/lane_sums.glsl"

// Whether activations pass through shared memory. Cards with scalar loads do better without.
layout(constant_id = 3) const bool STAGED = false;
// For integers alone: whether the next step loads while this one is multiplied.
layout(constant_id = 4) const bool AHEAD = false;

const uint TILE_VECTORS = TOKENS * ENTRY_VECTORS;
// Two steps alternate, so that one barrier a step is enough.
shared uvec4 staged[STAGED ? 2 * TILE_VECTORS : 1];

uvec4 activations(uint first, uint index) { return STAGED ? staged[first + index] : prepared[first + index]; }

vec4 four_sums(uint row, uint token) {
    uint at = row * TOKENS + token;
    return vec4(sums[at], sums[at + 1], sums[at + 2], sums[at + 3]);
}

uint lane, row_places[ROWS];

uint step_entries(uint step) { return (step * pitch + first_token) * ENTRY_VECTORS; }

void accumulate_in_order() {
    LOOP for (uint span = 0; span < spans; span++) {
        Scales scales[ROWS];
        UNROLL for (uint row = 0; row < ROWS; row++) scales[row] = load_scales(row_places[row] + span * SPAN_BYTES, lane);
        uint index = 0;
        LOOP do {
            Step steps[ROWS];
            UNROLL for (uint row = 0; row < ROWS; row++)
                steps[row] = load_step(row_places[row] + span * SPAN_BYTES, lane, scales[row], index);
            uint step = span * SPAN_STEPS + index, first = step_entries(step);
            if (STAGED) {
                uint home = step % 2 * TILE_VECTORS;
                for (uint i = gl_LocalInvocationID.x; i < TILE_VECTORS; i += gl_WorkGroupSize.x) staged[home + i] = prepared[first + i];
                barrier();
                first = home;
            }
            accumulate_step(steps, first);
        } while (SPAN_STEPS > 1 && ++index < SPAN_STEPS);
    }
}

#if FORM == 4
const uint STAGED_LOADS = (TILE_VECTORS + gl_WorkGroupSize.x - 1) / gl_WorkGroupSize.x;

Step steps[ROWS];
Scales scales[ROWS];
uvec4 next_activations[STAGED_LOADS];

uint staged_item(uint index) { return min(index * gl_WorkGroupSize.x + gl_LocalInvocationID.x, TILE_VECTORS - 1); }

void load_ahead(uint step) {
    UNROLL for (uint row = 0; row < ROWS; row++) {
        steps[row] = load_quants(span_place(row_places[row], step), lane, step % SPAN_STEPS);
        if (SPAN_STEPS == 1) scales[row] = load_scales(span_place(row_places[row], step), lane);
    }
    UNROLL for (uint i = 0; STAGED && i < STAGED_LOADS; i++) next_activations[i] = prepared[step_entries(step) + staged_item(i)];
}

// Once a step's second block is unpacked its registers are free, so the next step's loads take no more of them.
void accumulate_ahead() {
    uint step_count = spans * SPAN_STEPS;
    load_ahead(0);
    LOOP for (uint step = 0; step < step_count; step++) {
        uint first = step_entries(step);
        if (SPAN_STEPS > 1 && step % SPAN_STEPS == 0) {
            UNROLL for (uint row = 0; row < ROWS; row++) scales[row] = load_scales(span_place(row_places[row], step), lane);
        }
        if (STAGED) {
            first = step % 2 * TILE_VECTORS;
            UNROLL for (uint i = 0; i < STAGED_LOADS; i++) {
                if (i * gl_WorkGroupSize.x + gl_LocalInvocationID.x < TILE_VECTORS) staged[first + staged_item(i)] = next_activations[i];
            }
            barrier();
        }
        UNROLL for (uint row = 0; row < ROWS; row++) set_factors(steps[row], scales[row], step % SPAN_STEPS);
        UNROLL for (uint block = 0; block < 2; block++) {
            unpack_block(steps, block);
            if (block == 1) load_ahead(min(step + 1, step_count - 1));
            multiply_block(block, first);
        }
    }
}
#endif

void main() {
    if (!find_tokens(gl_WorkGroupID.x, TOKENS)) return;
    load_codebook();
    lane = gl_LocalInvocationID.x % TILE_ROWS;
    uint first_tile = ((first_group + gl_WorkGroupID.y) * gl_WorkGroupSize.x + gl_LocalInvocationID.x) / TILE_ROWS * ROWS;
    UNROLL for (uint row = 0; row < ROWS; row++) row_places[row] = tile_place(first_tile + row);

    clear_sums();
#if FORM == 4
    if (AHEAD) accumulate_ahead();
#endif
    if (!AHEAD) accumulate_in_order();

    UNROLL for (uint i = 0; i < ROWS * TOKENS; i += 4) {
        uint row = i / TOKENS, token = i % TOKENS;
        finish_tokens(first_tile + row, lane, first_token + token + uvec4(0, 1, 2, 3), four_sums(row, token), four_sums(row | 1, token));
    }
}
