// Single-precision multiply-adds.

#ifdef FLOAT_WEIGHTS
const bool SCALE_WEIGHTS = true;
#else
// Scaling 16 weights once is cheaper than scaling a sum for each of many tokens.
const bool SCALE_WEIGHTS = TOKENS >= 16;
#endif

// Sixteen weights of each row, from `word` on.
void accumulate_half(Step steps[ROWS], uint word, uint first) {
    mat4 values[ROWS];
    UNROLL for (uint row = 0; row < ROWS; row++) {
        Step step = steps[row];
        mat4 row_values;
        UNROLL for (uint i = 0; i < 4; i++) row_values[i] = step_values(step, word + i);
#ifndef FLOAT_WEIGHTS
        if (SCALE_WEIGHTS) row_values = row_values * step.factors.scale[group_of(word)] + step.factors.offset[group_of(word)];
#endif
        values[row] = row_values;
    }
    UNROLL for (uint token = 0; token < TOKENS; token++) {
        mat4 inputs;
        UNROLL for (uint i = 0; i < 4; i++) inputs[i] = uintBitsToFloat(activations(first, token * ENTRY_VECTORS + word + i));
        UNROLL for (uint row = 0; row < ROWS; row++) {
            mat4 row_values = values[row];
            float sum = SCALE_WEIGHTS ? sums[row * TOKENS + token] : 0.0;
            UNROLL for (uint i = 0; i < 4; i++) sum = add_products(sum, row_values[i], inputs[i]);
#ifndef FLOAT_WEIGHTS
            if (!SCALE_WEIGHTS) {
                Factors factors = steps[row].factors;
                sum = sums[row * TOKENS + token] + factors.scale[group_of(word)] * sum;
                if (word % 8 == 4) sum = with_offsets(sum, factors.offset, entry_sums(first, token), word / 8);
            }
#endif
            sums[row * TOKENS + token] = sum;
        }
    }
}

void accumulate_block(Step steps[ROWS], uint block, uint first) {
    UNROLL for (uint side = 0; side < 2; side++) accumulate_half(steps, 8 * block + 4 * side, first);
}
