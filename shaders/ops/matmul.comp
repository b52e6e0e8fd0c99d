#version 450
#extension GL_GOOGLE_include_directive : require
#if FORM == 4
#extension GL_EXT_integer_dot_product : require
#elif FORM == 2
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#endif

// Matmuls for many tokens. Each lane keeps a ROWS by TOKENS tile of sums in registers, and unpacks a weight once for
// all of those tokens. Tokens vary fastest across workgroups, so that they meet the same weights in the GPU's cache.

#define KERNEL_CONSTANTS 5
#include "lib/matmul.glsl"
#include "lib/lane_sums.glsl"

// Whether activations pass through shared memory. Cards with scalar loads do better without.
layout(constant_id = 3) const bool STAGED = false;
// For integers alone: whether the next step loads while this one is multiplied.
layout(constant_id = 4) const bool AHEAD = false;

const uint TILE_VECTORS = TOKENS * ENTRY_VECTORS;
// Two steps alternate, so that one barrier a step is enough.
shared uvec4 staged[STAGED ? 2 * TILE_VECTORS : 1];

// No buffer reaches this bound. It shows the compiler that adding `index` cannot wrap, so that goes into the load's offset.
// Cards that are left with floats cannot do that.
const uint MAX_FIRST = FORM == 1 ? 0xffffffffu : (1 << 28) - 4096;

uvec4 activations(uint first, uint index) { return STAGED ? staged[first + index] : quantized[min(first, MAX_FIRST) + index]; }

vec4 four_sums(uint row, uint token) {
    uint at = row * TOKENS + token;
    return vec4(sums[at], sums[at + 1], sums[at + 2], sums[at + 3]);
}

uint lane, row_places[ROWS];

const uint STAGED_LOADS = (TILE_VECTORS + gl_WorkGroupSize.x - 1) / gl_WorkGroupSize.x;

// With AHEAD, a step's second block stays unpacked, and is multiplied only once the next step's loads are out. Nothing
// that is being loaded then crosses the end of the loop, where compilers would copy it and so wait for it.
// This is where that block's activations are.
uint waiting_first;

void accumulate(Scales scales[ROWS], uint span, uint index) {
    Step steps[ROWS];
    UNROLL for (uint row = 0; row < ROWS; row++) steps[row] = load_quants(row_places[row] + span * SPAN_BYTES, lane, index);
    uint step = span * SPAN_STEPS + index, first = (step * pitch + first_token) * ENTRY_VECTORS, thread = gl_LocalInvocationID.x;
    uvec4 loaded[STAGED_LOADS];
    UNROLL for (uint i = 0; i < (STAGED ? STAGED_LOADS : 0); i++)
        loaded[i] = quantized[first + min(i * gl_WorkGroupSize.x + thread, TILE_VECTORS - 1)];
#if FORM == 4
    if (AHEAD) multiply_block(1, waiting_first, !STAGED);
#endif
    if (STAGED) {
        first = step % 2 * TILE_VECTORS;
        UNROLL for (uint i = 0; i < STAGED_LOADS; i++) {
            uint item = i * gl_WorkGroupSize.x + thread;
            if (item < TILE_VECTORS) staged[first + item] = loaded[i];
        }
        barrier();
    }
    UNROLL for (uint row = 0; row < ROWS; row++) set_factors(steps[row], scales[row], index);
#if FORM == 4
    UNROLL for (uint block = 0; block < 2; block++) {
        unpack_block(steps, block);
        if (block == 0 || !AHEAD) multiply_block(block, first, false);
    }
    waiting_first = first;
#else
    accumulate_step(steps, first);
#endif
}

#if FORM == 4
// The first step finds a block of zeros waiting.
void start_ahead() {
    UNROLL for (uint i = 0; i < ROWS * 8; i++) quants[i] = 0;
    UNROLL for (uint row = 0; row < ROWS; row++) row_factors[row] = Factors(vec4(0), vec4(0));
    UNROLL for (uint token = 0; token < TOKENS; token++) {
        token_scales[token] = vec2(0);
        token_sums[token] = vec4(0);
    }
    waiting_first = STAGED ? TILE_VECTORS : first_token * ENTRY_VECTORS;
    if (!STAGED) return;
    for (uint i = gl_LocalInvocationID.x; i < TILE_VECTORS; i += gl_WorkGroupSize.x) staged[waiting_first + i] = uvec4(0);
    barrier();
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
    if (AHEAD) start_ahead();
#endif
    LOOP for (uint span = 0; span < spans; span++) {
        Scales scales[ROWS];
        UNROLL for (uint row = 0; row < ROWS; row++) scales[row] = load_scales(row_places[row] + span * SPAN_BYTES, lane);
        uint index = 0;
        LOOP do accumulate(scales, span, index);
        while (SPAN_STEPS > 1 && ++index < SPAN_STEPS);
    }
#if FORM == 4
    if (AHEAD) multiply_block(1, waiting_first, !STAGED);
#endif

    UNROLL for (uint i = 0; i < ROWS * TOKENS; i += 4) {
        uint row = i / TOKENS, token = i % TOKENS;
        tokens_epilogue(first_tile + row, lane, first_token + token + uvec4(0, 1, 2, 3), four_sums(row, token), four_sums(row | 1, token));
    }
}
