// Integer dot products: four weights an instruction.

// The block in hand.
int quants[ROWS * 8];
Factors row_factors[ROWS];
// For each token: the scales of the step's blocks, their sums, and the sums of their first halves.
vec2 token_scales[TOKENS];
vec4 token_sums[TOKENS];

void unpack_block(Step steps[ROWS], uint block) {
    UNROLL for (uint row = 0; row < ROWS; row++) {
        Step step = steps[row];
        row_factors[row] = step.factors;
        UNROLL for (uint i = 0; i < 8; i++) quants[8 * row + i] = int(step_quants(step, 8 * block + i));
    }
}

// With `has_scales`, the tokens' scales and sums are those that the last call read.
void multiply_block(uint block, uint first, bool has_scales) {
    UNROLL for (uint token = 0; token < TOKENS; token++) {
        uint index = token * ENTRY_VECTORS + 2 * block;
        ivec4 low = ivec4(activations(first, index)), high = ivec4(activations(first, index + 1));
        if (!has_scales) {
            token_scales[token] = entry_scales(first, token).xy;
            token_sums[token] = entry_sums(first, token);
        }
        float scale = token_scales[token][block];
        UNROLL for (uint row = 0; row < ROWS; row++) {
            Factors factors = row_factors[row];
            int low_dot = 0;
            UNROLL for (uint i = 0; i < 4; i++) low_dot += dotPacked4x8EXT(quants[8 * row + i], low[i]);
            int high_dot = GROUP == 32 ? low_dot : 0;
            UNROLL for (uint i = 0; i < 4; i++) high_dot += dotPacked4x8EXT(quants[8 * row + 4 + i], high[i]);
            float sum = sums[row * TOKENS + token];
#if GROUP == 32
            sum += factors.scale[block] * float(high_dot) * scale;
#else
            sum += (factors.scale[2 * block] * float(low_dot) + factors.scale[2 * block + 1] * float(high_dot)) * scale;
#endif
            if (HAS_OFFSET) sum = with_offsets(sum, factors.offset, token_sums[token], block);
            sums[row * TOKENS + token] = sum;
        }
    }
}

void accumulate_block(Step steps[ROWS], uint block, uint first) {
    unpack_block(steps, block);
    multiply_block(block, first, false);
}
