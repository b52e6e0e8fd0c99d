#version 450
#extension GL_GOOGLE_include_directive : require
#if FORM == 4
#extension GL_EXT_integer_dot_product : require
#elif FORM == 2
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#endif

// Products for many tokens. Each lane keeps a ROWS by TOKENS tile of sums in registers, and unpacks a weight once for
// all of those tokens. Tokens vary fastest across workgroups, so that they meet the same weights in the cache.

#define OWN_CONSTANTS 4
#include "lib/product.glsl"
#include "lib/lane_sums.glsl"

// Whether activations pass through shared memory. Cards with scalar loads do better without.
layout(constant_id = 3) const bool STAGED = false;

const uint TILE_VECTORS = TOKENS * ENTRY_VECTORS;
// Two steps alternate, so that one barrier a step is enough.
shared uvec4 staged[STAGED ? 2 * TILE_VECTORS : 1];

uvec4 activations(uint first, uint index) { return STAGED ? staged[first + index] : prepared[first + index]; }

vec4 four_sums(uint row, uint token) {
    uint at = row * TOKENS + token;
    return vec4(sums[at], sums[at + 1], sums[at + 2], sums[at + 3]);
}

// Four tokens of one of the lane's rows. A paired matrix keeps its partners in the odd tiles.
void finish_tokens(uint tile, uint lane, uint token, vec4 own, vec4 partners) {
    uint row = (finish == GATE_PAIR ? tile / 2 : tile) * TILE_ROWS + lane;
    if (row >= rows || token >= end_token || finish == GATE_PAIR && tile % 2 == 1) return;
    uvec4 tokens = min(token + uvec4(0, 1, 2, 3), end_token - 1), places = tokens * stride + column + row;
    vec4 scales = vec4(token_scale(tokens.x), token_scale(tokens.y), token_scale(tokens.z), token_scale(tokens.w));
    vec2 both = vec2(0);
    if (has_bias != 0) both = biases(row);
    vec4 values = finished(own * scales + both.x, partners * scales + both.y, places);
    UNROLL for (uint i = 0; i < 4; i++) {
        if (token + i < end_token) outputs[places[i]] = values[i];
    }
}

void main() {
    if (!find_tokens(gl_WorkGroupID.x, TOKENS)) return;
    load_codebook();
    uint thread = gl_LocalInvocationID.x;
    uint lane = thread % TILE_ROWS;
    uint first_tile = (gl_WorkGroupID.y * gl_WorkGroupSize.x + thread) / TILE_ROWS * ROWS;
    uint row_places[ROWS];
    UNROLL for (uint row = 0; row < ROWS; row++) row_places[row] = tile_place(first_tile + row);

    clear_sums();
    LOOP for (uint span = 0; span < spans; span++) {
        Scales scales[ROWS];
        UNROLL for (uint row = 0; row < ROWS; row++) scales[row] = load_scales(row_places[row] + span * SPAN_BYTES, lane);
        uint index = 0;
        LOOP do {
            Step steps[ROWS];
            UNROLL for (uint row = 0; row < ROWS; row++)
                steps[row] = load_step(row_places[row] + span * SPAN_BYTES, lane, scales[row], index);
            uint step = span * SPAN_STEPS + index;
            uint first = (step * pitch + first_token) * ENTRY_VECTORS;
            if (STAGED) {
                uint home = step % 2 * TILE_VECTORS;
                for (uint i = thread; i < TILE_VECTORS; i += gl_WorkGroupSize.x) staged[home + i] = prepared[first + i];
                barrier();
                first = home;
            }
            accumulate_step(steps, first);
        } while (SPAN_STEPS > 1 && ++index < SPAN_STEPS);
    }

    UNROLL for (uint i = 0; i < ROWS * TOKENS; i += 4) {
        uint row = i / TOKENS, token = i % TOKENS;
        finish_tokens(first_tile + row, lane, first_token + token, four_sums(row, token), four_sums(row | 1, token));
    }
}
