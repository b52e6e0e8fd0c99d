// The arithmetic of matvec and matmul. A lane owns ROWS rows, and a sum for each of TOKENS tokens. Lanes side by side
// read the same activations, which AMD cards can therefore hold in scalar registers.

layout(constant_id = 1) const uint ROWS = 1;
layout(constant_id = 2) const uint TOKENS = 1;

float sums[ROWS * TOKENS];

// Vector `index` of the entries that start at `first`. Each kernel defines it.
uvec4 activations(uint first, uint index);

vec4 entry_scales(uint first, uint token) { return uintBitsToFloat(activations(first, token * ENTRY_VECTORS + VALUE_VECTORS)); }
vec4 entry_sums(uint first, uint token) { return uintBitsToFloat(activations(first, token * ENTRY_VECTORS + VALUE_VECTORS + 1)); }

void clear_sums() {
    UNROLL for (uint i = 0; i < ROWS * TOKENS; i++) sums[i] = 0.0;
}

#ifndef FLOAT_WEIGHTS
// Adds a block's offsets times its activations.
float with_offsets(float sum, vec4 offset, vec4 totals, uint block) {
#if GROUP == 32
    return sum + offset[block] * totals[block];
#else
    return sum + offset[2 * block + 1] * totals[block] + (offset[2 * block] - offset[2 * block + 1]) * totals[2 + block];
#endif
}
#endif

#if FORM == 4
#include "lib/sums_int8.glsl"
#elif FORM == 2
#include "lib/sums_fp16.glsl"
#else
#include "lib/sums_fp32.glsl"
#endif

// A loop and not two calls: drivers inline before they simplify, so each place of call adds to their time.
void accumulate_step(Step steps[ROWS], uint first) {
    UNROLL for (uint block = 0; block < 2; block++) accumulate_block(steps, block, first);
}
