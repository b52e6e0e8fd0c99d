// Packed half-precision multiply-adds: two weights an instruction. Each half adds up at most 16 products of at most
// HALVES_PEAK before it joins a single-precision sum, so nothing overflows.

#include "lib/even_bytes.glsl"

void accumulate_block(Step steps[ROWS], uint block, uint first) {
    f16vec2 quants[ROWS * 16];
    UNROLL for (uint row = 0; row < ROWS; row++) {
        Step step = steps[row];
        UNROLL for (uint i = 0; i < 16; i++) quants[16 * row + i] = even_bytes(step_quants(step, 8 * block + i / 2) >> i % 2 * 8);
    }
    UNROLL for (uint token = 0; token < TOKENS; token++) {
        uvec4 inputs[4];
        UNROLL for (uint i = 0; i < 4; i++) inputs[i] = activations(first, token * ENTRY_VECTORS + 4 * block + i);
        UNROLL for (uint row = 0; row < ROWS; row++) {
            Factors factors = steps[row].factors;
            float sum = sums[row * TOKENS + token];
            UNROLL for (uint start = 0; start < 16; start += GROUP / 2) {
                f16vec2 pair = f16vec2(0);
                UNROLL for (uint i = 0; i < GROUP / 2; i++)
                    pair = fma(quants[16 * row + start + i], unpackFloat2x16(inputs[(start + i) / 4][i % 4]), pair);
                float scale = 128.0 * factors.scale[group_of(8 * block + start / 2)];
                sum = sum + scale * float(pair.x) + scale * float(pair.y);
            }
            if (HAS_OFFSET) sum = with_offsets(sum, factors.offset, entry_sums(first, token), block);
            sums[row * TOKENS + token] = sum;
        }
    }
}
