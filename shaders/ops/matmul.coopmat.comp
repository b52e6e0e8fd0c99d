#version 450
#extension GL_GOOGLE_include_directive : require

// Matmuls for many tokens on matrix units. A workgroup takes two tiles and TOKENS tokens. Step by step it unpacks
// the weights to halves in shared memory, and each subgroup multiplies its share of the rows by its share of the tokens.

#include "lib/cooperative.glsl"
#define KERNEL_CONSTANTS 7
#include "lib/matmul.glsl"

layout(constant_id = 4) const uint TOKENS = 64;
layout(constant_id = 5) const uint ROW_GROUPS = 2;
// Whether a step's two blocks serve as two buffers: one is staged while the other is multiplied, and the next step's
// loads are under way meanwhile.
layout(constant_id = 6) const bool DOUBLE_BUFFERED = false;

const uint GROUP_ROWS = 2 * TILE_ROWS, TOKEN_GROUPS = 2;
const uint SUBGROUP_ROWS = GROUP_ROWS / ROW_GROUPS / M, SUBGROUP_TOKENS = TOKENS / TOKEN_GROUPS / N; // in matrices
// Vectors in a token's line of sums, which at the end replace the weights.
const uint SUM_LINE = GROUP_ROWS / 4 + 1;

shared uvec4 weights[GROUP_ROWS * LINE];
shared uvec4 inputs[TOKENS * LINE];

const uint THREADS = gl_WorkGroupSize.x;
// With more threads than rows, two share a row.
const uint SHARERS = THREADS > GROUP_ROWS ? 2 : 1, ROW_LOADS = SHARERS * GROUP_ROWS / THREADS;
// For each block.
const uint INPUT_LOADS = (4 * TOKENS + THREADS - 1) / THREADS;

uint first_tile, subgroup_row, subgroup_token;
Sums sums[SUBGROUP_ROWS * SUBGROUP_TOKENS];

// The thread's share of a step, between memory and shared memory.
Step loaded_steps[ROW_LOADS];
Scales loaded_scales[ROW_LOADS];
uvec4 loaded_inputs[2 * INPUT_LOADS];

uint row_of(uint index) { return (index * THREADS + gl_LocalInvocationID.x) % GROUP_ROWS; }

void load(uint step) {
    UNROLL for (uint i = 0; i < ROW_LOADS; i++) {
        uint place = span_place(tile_place(first_tile + row_of(i) / TILE_ROWS), step), lane = row_of(i) % TILE_ROWS;
        loaded_scales[i] = load_scales(place, lane);
        loaded_steps[i] = load_quants(place, lane, step % SPAN_STEPS);
    }
    UNROLL for (uint i = 0; i < 2 * INPUT_LOADS; i++) {
        uint item = min(i / 2 * THREADS + gl_LocalInvocationID.x, 4 * TOKENS - 1);
        loaded_inputs[i] = quantized[(step * pitch + first_token + item / 4) * ENTRY_VECTORS + i % 2 * 4 + item % 4];
    }
}

void stage(uint step, uint block) {
    UNROLL for (uint i = 0; i < ROW_LOADS; i++) {
        Step loaded = loaded_steps[i];
        set_factors(loaded, loaded_scales[i], step % SPAN_STEPS);
        UNROLL for (uint index = 0; index < 4; index++) {
            if (SHARERS == 2 && index / 2 != gl_LocalInvocationID.x / GROUP_ROWS) continue;
            uint vector = 4 * block + index;
            vec4 low = step_weights(loaded, 2 * vector).xzyw, high = step_weights(loaded, 2 * vector + 1).xzyw;
            weights[row_of(i) * LINE + vector] = uvec4(pack_halves_roughly(low), pack_halves_roughly(high));
        }
    }
    UNROLL for (uint i = 0; i < INPUT_LOADS; i++) {
        uint item = i * THREADS + gl_LocalInvocationID.x;
        if (item < 4 * TOKENS) inputs[item / 4 * LINE + 4 * block + item % 4] = loaded_inputs[2 * i + block];
    }
}

void multiply(uint first_vector, uint end_vector) {
    LOOP for (uint vector = first_vector; vector < end_vector; vector += K / 8) {
        Left lefts[SUBGROUP_ROWS];
        UNROLL for (uint i = 0; i < SUBGROUP_ROWS; i++) coopMatLoad(lefts[i], weights, (subgroup_row + i * M) * LINE + vector, LINE, BY_ROWS);
        UNROLL for (uint j = 0; j < SUBGROUP_TOKENS; j++) {
            Right right;
            coopMatLoad(right, inputs, (subgroup_token + j * N) * LINE + vector, LINE, BY_COLUMNS);
            UNROLL for (uint i = 0; i < SUBGROUP_ROWS; i++) sums[j * SUBGROUP_ROWS + i] = coopMatMulAdd(lefts[i], right, sums[j * SUBGROUP_ROWS + i]);
        }
    }
}

void accumulate_in_order() {
    LOOP for (uint step = 0; step < spans * SPAN_STEPS; step++) {
        load(step);
        UNROLL for (uint block = 0; block < 2; block++) stage(step, block);
        barrier();
        multiply(0, 8);
        barrier();
    }
}

void accumulate_double_buffered() {
    load(0);
    stage(0, 0);
    barrier();
    LOOP for (uint step = 0; step < spans * SPAN_STEPS; step++) {
        uint next = min(step + 1, spans * SPAN_STEPS - 1);
        stage(step, 1);
        load(next);
        multiply(0, 4);
        barrier();
        multiply(4, 8);
        stage(next, 0);
        barrier();
    }
}

// The epilogue of matrix `index` of each token group, from shared memory.
void staged_epilogue(uint index) {
    const uint TILE_VECTORS = TILE_ROWS / 4;
    bool paired = epilogue == GATE_PAIR;
    uint vectors = paired ? TILE_VECTORS : 2 * TILE_VECTORS, first_row = (paired ? first_tile / 2 : first_tile) * TILE_ROWS;
    LOOP for (uint item = gl_LocalInvocationID.x; item < TOKEN_GROUPS * N * vectors; item += gl_WorkGroupSize.x) {
        uint line = item / vectors, vector = item % vectors;
        uint token = first_token + (line / N * SUBGROUP_TOKENS + index) * N + line % N, row = first_row + 4 * vector;
        if (token >= end_token || row >= rows) continue;
        vec4 row_sums = uintBitsToFloat(weights[line * SUM_LINE + vector]);
        vec4 partners = uintBitsToFloat(weights[line * SUM_LINE + (vector | TILE_VECTORS)]);
        rows_epilogue(token, row, row_sums * token_scale(token), partners * token_scale(token), true);
    }
}

void main() {
    if (!find_tokens(gl_WorkGroupID.x, TOKENS)) return;
    load_codebook();
    first_tile = 2 * (first_group + gl_WorkGroupID.y);
    uint token_group = gl_SubgroupID / ROW_GROUPS;
    subgroup_row = gl_SubgroupID % ROW_GROUPS * SUBGROUP_ROWS * M;
    subgroup_token = token_group * SUBGROUP_TOKENS * N;

    UNROLL for (uint i = 0; i < SUBGROUP_ROWS * SUBGROUP_TOKENS; i++) sums[i] = Sums(0.0);
    if (DOUBLE_BUFFERED) accumulate_double_buffered();
    else accumulate_in_order();

    UNROLL for (uint j = 0; j < SUBGROUP_TOKENS; j++) {
        UNROLL for (uint i = 0; i < SUBGROUP_ROWS; i++)
            coopMatStore(sums[j * SUBGROUP_ROWS + i], weights, token_group * N * SUM_LINE + (subgroup_row + i * M) / 4, SUM_LINE, BY_COLUMNS);
        barrier();
        staged_epilogue(j);
        barrier();
    }
}
