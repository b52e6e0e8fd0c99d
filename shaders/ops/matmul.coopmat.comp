#version 450
#extension GL_GOOGLE_include_directive : require

// Products for many tokens on matrix units. A workgroup takes two tiles and TOKENS tokens. Step by step it unpacks
// the weights to halves in shared memory, and each subgroup multiplies its share of the rows by its share of the tokens.

#include "lib/cooperative.glsl"
#define OWN_CONSTANTS 6
#include "lib/product.glsl"

layout(constant_id = 4) const uint TOKENS = 64;
layout(constant_id = 5) const uint ROW_GROUPS = 2;

const uint GROUP_ROWS = 2 * TILE_ROWS, TOKEN_GROUPS = 2;
const uint OWN_ROWS = GROUP_ROWS / ROW_GROUPS / M, OWN_TOKENS = TOKENS / TOKEN_GROUPS / N; // in matrices
// Vectors in a token's line of sums, which at the end replace the weights.
const uint SUM_LINE = GROUP_ROWS / 4 + 1;

shared uvec4 weights[GROUP_ROWS * LINE];
shared uvec4 inputs[TOKENS * LINE];

uint first_tile;

void stage_block(Step step, uint row, uint block) {
    UNROLL for (uint i = 0; i < 4; i++) {
        uint word = 8 * block + 2 * i;
        vec4 low = step_weights(step, word).xzyw, high = step_weights(step, word + 1).xzyw;
        weights[row * LINE + 4 * block + i] = uvec4(pack_halves_roughly(low), pack_halves_roughly(high));
    }
}

void stage(uint step) {
    // With more threads than rows, two share a row.
    const uint SHARERS = gl_WorkGroupSize.x > GROUP_ROWS ? 2 : 1;
    for (uint item = gl_LocalInvocationID.x; item < SHARERS * GROUP_ROWS; item += gl_WorkGroupSize.x) {
        uint row = item % GROUP_ROWS, lane = row % TILE_ROWS;
        uint place = tile_place(first_tile + row / TILE_ROWS) + step / SPAN_STEPS * SPAN_BYTES;
        Step own = load_step(place, lane, load_scales(place, lane), step % SPAN_STEPS);
        if (SHARERS == 1 || item < GROUP_ROWS) stage_block(own, row, 0);
        if (SHARERS == 1 || item >= GROUP_ROWS) stage_block(own, row, 1);
    }
    for (uint item = gl_LocalInvocationID.x; item < TOKENS * 8; item += gl_WorkGroupSize.x)
        inputs[item / 8 * LINE + item % 8] = prepared[(step * pitch + first_token + item / 8) * ENTRY_VECTORS + item % 8];
}

// Finishes matrix `index` of each token group, from shared memory.
void finish_staged(uint index) {
    const uint TILE_VECTORS = TILE_ROWS / 4;
    bool paired = finish == GATE_PAIR;
    uint vectors = paired ? TILE_VECTORS : 2 * TILE_VECTORS, first_row = (paired ? first_tile / 2 : first_tile) * TILE_ROWS;
    LOOP for (uint item = gl_LocalInvocationID.x; item < TOKEN_GROUPS * N * vectors; item += gl_WorkGroupSize.x) {
        uint line = item / vectors, vector = item % vectors;
        uint token = first_token + (line / N * OWN_TOKENS + index) * N + line % N, row = first_row + 4 * vector;
        if (token >= end_token || row >= rows) continue;
        vec4 own = uintBitsToFloat(weights[line * SUM_LINE + vector]);
        vec4 partners = uintBitsToFloat(weights[line * SUM_LINE + (vector | TILE_VECTORS)]);
        finish_rows(token, row, own * token_scale(token), partners * token_scale(token), true);
    }
}

void main() {
    if (!find_tokens(gl_WorkGroupID.x, TOKENS)) return;
    load_codebook();
    first_tile = 2 * gl_WorkGroupID.y;
    uint token_group = gl_SubgroupID / ROW_GROUPS;
    uint own_row = gl_SubgroupID % ROW_GROUPS * OWN_ROWS * M, own_token = token_group * OWN_TOKENS * N;

    Sums sums[OWN_ROWS * OWN_TOKENS];
    UNROLL for (uint i = 0; i < OWN_ROWS * OWN_TOKENS; i++) sums[i] = Sums(0.0);
    LOOP for (uint step = 0; step < spans * SPAN_STEPS; step++) {
        stage(step);
        barrier();
        LOOP for (uint vector = 0; vector < 8; vector += K / 8) {
            Left lefts[OWN_ROWS];
            UNROLL for (uint i = 0; i < OWN_ROWS; i++) coopMatLoad(lefts[i], weights, (own_row + i * M) * LINE + vector, LINE, BY_ROWS);
            UNROLL for (uint j = 0; j < OWN_TOKENS; j++) {
                Right right;
                coopMatLoad(right, inputs, (own_token + j * N) * LINE + vector, LINE, BY_COLUMNS);
                UNROLL for (uint i = 0; i < OWN_ROWS; i++) sums[j * OWN_ROWS + i] = coopMatMulAdd(lefts[i], right, sums[j * OWN_ROWS + i]);
            }
        }
        barrier();
    }

    UNROLL for (uint j = 0; j < OWN_TOKENS; j++) {
        UNROLL for (uint i = 0; i < OWN_ROWS; i++)
            coopMatStore(sums[j * OWN_ROWS + i], weights, token_group * N * SUM_LINE + (own_row + i * M) / 4, SUM_LINE, BY_COLUMNS);
        barrier();
        finish_staged(j);
        barrier();
    }
}
