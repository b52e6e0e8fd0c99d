// What both product kernels share. A lane owns one row in each of ROWS tiles, and a sum for each of TOKENS tokens.
// Lanes side by side read the same activations, which AMD cards can therefore hold in scalar registers.

#if INT8
#extension GL_EXT_integer_dot_product : require
#endif

#include "lib/common.glsl"
#include "lib/prepared.glsl"
#include "lib/weights.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint ROWS = 1;
layout(constant_id = 2) const uint TOKENS = 1;

layout(push_constant) uniform Shape {
    uint rows;   // of output
    uint tiles;
    uint spans;  // in a row
    uint pitch;  // tokens in the prepared buffer
    uint stride; // of the output
    uint column;
    uint finish;
    uint has_bias;
};

const uint STORE = 0, ADD = 1, GATE = 2, GATE_PAIR = 3;

layout(binding = 0) readonly buffer Count { uint token_count; };
layout(binding = 2) readonly restrict buffer Prepared { uvec4 prepared[]; };
layout(binding = 3) readonly restrict buffer Bias { float bias[]; };
layout(binding = 4) restrict buffer Output { float outputs[]; };

float sums[ROWS * TOKENS];

// Vector `index` of the step whose activations start at `first`. Each kernel defines it.
uvec4 activations(uint first, uint index);

#if INT8

void accumulate_block(Step steps[ROWS], uint block, uint first) {
    int quants[ROWS * 8];
    UNROLL for (uint row = 0; row < ROWS; row++) {
        Step step = steps[row];
        UNROLL for (uint i = 0; i < 8; i++) quants[8 * row + i] = int(step_quants(step, 8 * block + i));
    }
    UNROLL for (uint token = 0; token < TOKENS; token++) {
        uint index = token * STEP_VECTORS + block * BLOCK_VECTORS;
        ivec4 low = ivec4(activations(first, index)), high = ivec4(activations(first, index + 1));
        vec4 totals = uintBitsToFloat(activations(first, index + 2));
        UNROLL for (uint row = 0; row < ROWS; row++) {
            Factors factors = steps[row].factors;
            int low_dot = 0;
            UNROLL for (uint i = 0; i < 4; i++) low_dot += dotPacked4x8EXT(quants[8 * row + i], low[i]);
            int high_dot = GROUP == 32 ? low_dot : 0;
            UNROLL for (uint i = 0; i < 4; i++) high_dot += dotPacked4x8EXT(quants[8 * row + 4 + i], high[i]);
            float sum = sums[row * TOKENS + token];
#if GROUP == 32
            sum += factors.scale[block] * float(high_dot) * totals.x;
            if (HAS_OFFSET) sum += factors.offset[block] * totals.y;
#else
            sum += (factors.scale[2 * block] * float(low_dot) + factors.scale[2 * block + 1] * float(high_dot)) * totals.x;
            if (HAS_OFFSET) sum = sum + factors.offset[2 * block] * totals.z + factors.offset[2 * block + 1] * totals.w;
#endif
            sums[row * TOKENS + token] = sum;
        }
    }
}

#else

#ifdef FLOAT_WEIGHTS
const bool SCALE_WEIGHTS = true;
#else
// Scaling 16 weights once is cheaper than scaling a sum for each of many tokens.
const bool SCALE_WEIGHTS = TOKENS >= 8;
#endif

void accumulate_half(Step steps[ROWS], uint block, uint side, uint first) {
    mat4 values[ROWS];
    vec2 factors[ROWS];
    UNROLL for (uint row = 0; row < ROWS; row++) {
        Step step = steps[row];
        mat4 own;
        UNROLL for (uint i = 0; i < 4; i++) own[i] = step_values(step, 8 * block + 4 * side + i);
#ifndef FLOAT_WEIGHTS
        uint group = GROUP == 32 ? block : 2 * block + side;
        factors[row] = vec2(step.factors.scale[group], step.factors.offset[group]);
        if (SCALE_WEIGHTS) own = HAS_OFFSET ? own * factors[row].x + factors[row].y : own * factors[row].x;
#endif
        values[row] = own;
    }
    UNROLL for (uint token = 0; token < TOKENS; token++) {
        uint index = token * STEP_VECTORS + block * BLOCK_VECTORS;
        mat4 inputs;
        UNROLL for (uint i = 0; i < 4; i++) inputs[i] = uintBitsToFloat(activations(first, index + 4 * side + i));
        UNROLL for (uint row = 0; row < ROWS; row++) {
            mat4 own = values[row];
            // Not fma(): GCN 1 has a fast multiply-add, but its fused one runs at a sixteenth of the rate.
            float sum = SCALE_WEIGHTS ? sums[row * TOKENS + token] : 0.0;
            UNROLL for (uint i = 0; i < 16; i++) sum += own[i / 4][i % 4] * inputs[i / 4][i % 4];
#ifndef FLOAT_WEIGHTS
            if (!SCALE_WEIGHTS) {
                sum = sums[row * TOKENS + token] + factors[row].x * sum;
                if (HAS_OFFSET) sum += factors[row].y * uintBitsToFloat(activations(first, index + 8)[2 + side]);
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

#endif

// Tiles past the end repeat the last one, and their sums are dropped.
uint span_place(uint tile, uint span) { return (min(tile, tiles - 1) * spans + span) * SPAN_BYTES; }

void clear_sums() {
    UNROLL for (uint i = 0; i < ROWS * TOKENS; i++) sums[i] = 0.0;
}

float silu(float value) { return value / (1.0 + exp(-max(value, -80.0))); }

// `partner` is the sum of the same lane in the next tile, which only GATE_PAIR uses.
void store(uint tile, uint lane, uint token, float sum, float partner) {
    bool paired = finish == GATE_PAIR;
    uint row = (paired ? tile / 2 : tile) * TILE_ROWS + lane;
    if (row >= rows || token >= token_count || paired && tile % 2 == 1) return;
    uint at = token * stride + column + row;
    if (has_bias != 0) sum += bias[row];
    if (finish == ADD) sum += outputs[at];
    if (finish == GATE) sum *= silu(outputs[at]);
    if (paired) sum = silu(sum) * partner;
    outputs[at] = sum;
}
