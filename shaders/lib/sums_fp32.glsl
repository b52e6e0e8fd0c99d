// Single-precision multiply-adds. Not fma(): GCN 1 has a fast multiply-add, but its fused one runs at a sixteenth of
// the rate.

#ifdef FLOAT_WEIGHTS
const bool SCALE_WEIGHTS = true;
#else
// Scaling 16 weights once is cheaper than scaling a sum for each of many tokens.
const bool SCALE_WEIGHTS = TOKENS >= 16;
#endif

void accumulate_half(Step steps[ROWS], uint block, uint side, uint first) {
    uint first_word = 8 * block + 4 * side;
    mat4 values[ROWS];
    UNROLL for (uint row = 0; row < ROWS; row++) {
        Step step = steps[row];
        mat4 own;
        UNROLL for (uint i = 0; i < 4; i++) {
            if (SCALE_WEIGHTS) own[i] = step_weights(step, first_word + i);
#ifndef FLOAT_WEIGHTS
            else own[i] = step_values(step, first_word + i);
#endif
        }
        values[row] = own;
    }
    UNROLL for (uint token = 0; token < TOKENS; token++) {
        mat4 inputs;
        UNROLL for (uint i = 0; i < 4; i++) inputs[i] = uintBitsToFloat(activations(first, token * ENTRY_VECTORS + first_word + i));
        UNROLL for (uint row = 0; row < ROWS; row++) {
            mat4 own = values[row];
            float sum = SCALE_WEIGHTS ? sums[row * TOKENS + token] : 0.0;
            UNROLL for (uint i = 0; i < 16; i++) sum += own[i / 4][i % 4] * inputs[i / 4][i % 4];
#ifndef FLOAT_WEIGHTS
            if (!SCALE_WEIGHTS) {
                Factors factors = steps[row].factors;
                sum = sums[row * TOKENS + token] + factors.scale[group_of(first_word)] * sum;
                if (side == 1) sum = with_offsets(sum, factors.offset, entry_sums(first, token), block);
            }
#endif
            sums[row * TOKENS + token] = sum;
        }
    }
}

void accumulate_block(Step steps[ROWS], uint block, uint first) {
    accumulate_half(steps, block, 0, first);
    accumulate_half(steps, block, 1, first);
}
