#version 450
#extension GL_GOOGLE_include_directive : require

// Matmuls for many tokens on matrix units. Weights go from memory through registers into fragments, and only the
// activations, which all subgroups use, pass through shared memory. A subgroup takes the same 16 lanes of two adjacent
// tiles, so that it has both sides of a paired matrix.

layout(local_size_x_id = 0) in;

#include "lib/fragments.glsl"
#define KERNEL_CONSTANTS 6
#include "lib/matmul.glsl"

layout(constant_id = 4) const uint TOKENS = 64;
// Vectors of each step that are staged at a time: 1, 2 or 4. Two such stages alternate, so one barrier a stage is enough.
layout(constant_id = 5) const uint VECTORS = 4;

const uint FRAGMENTS = 2, TOKEN_FRAGMENTS = TOKENS / 16;

#include "lib/fragment_weights.glsl"

const uint THREADS = gl_WorkGroupSize.x, STAGES = 8 / VECTORS, STAGE_MATMULS = MATMULS / STAGES;
const uint STAGE_ITEMS = VECTORS * TOKENS * SHARES, STAGE_LOADS = (STAGE_ITEMS + THREADS - 1) / THREADS;
// A stage is [vector][token][share], so a subgroup reads one run. The odd length spreads its writes over the banks.
const uint RUN = TOKENS * SHARES + 1;

shared uvec4 staged[2 * VECTORS * RUN];

uvec4 next_activations[STAGE_LOADS];

void load_stage(uint round_index, uint stage) {
    UNROLL for (uint i = 0; i < STAGE_LOADS; i++) {
        uint item = i * THREADS + gl_LocalInvocationID.x, step = min(round_index * SHARES + item / VECTORS % SHARES, step_count() - 1);
        uint token = min(first_token + item / (VECTORS * SHARES), end_token - 1);
        next_activations[i] = quantized[(step * pitch + token) * ENTRY_VECTORS + stage * VECTORS + item % VECTORS];
    }
}

void store_stage(uint round_index, uint stage) {
    UNROLL for (uint i = 0; i < STAGE_LOADS; i++) {
        uint item = i * THREADS + gl_LocalInvocationID.x;
        bool is_in_row = SPAN_STEPS % SHARES == 0 || round_index * SHARES + item / VECTORS % SHARES < step_count();
        if (item < STAGE_ITEMS) staged[(stage % 2 * VECTORS + item % VECTORS) * RUN + item / VECTORS] = is_in_row ? next_activations[i] : uvec4(0);
    }
}

Operand token_operand(uint fragment, uint stage, uint matmul) {
    Operand operand;
    UNROLL for (uint word = 0; word < LINES * PAIRS; word++) {
        uint pair = matmul * PAIRS + word % PAIRS, token = 16 * fragment + lane_line(word / PAIRS);
        uvec4 vector = staged[(stage % 2 * VECTORS + pair / 4) * RUN + token * SHARES + lane_share()];
        operand.words[word] = vector[pair % 4];
    }
    return operand;
}

Sums sums[FRAGMENTS * TOKEN_FRAGMENTS];

void multiply_stage(uint stage) {
    UNROLL_FRAGMENTS for (uint matmul = 0; matmul < STAGE_MATMULS; matmul++) {
        Operand weights[FRAGMENTS];
        UNROLL_FRAGMENTS for (uint i = 0; i < FRAGMENTS; i++) weights[i] = weight_operand(i, stage * STAGE_MATMULS + matmul);
        UNROLL_FRAGMENTS for (uint j = 0; j < TOKEN_FRAGMENTS; j++) {
            Operand tokens = token_operand(j, stage, matmul);
            UNROLL_FRAGMENTS for (uint i = 0; i < FRAGMENTS; i++) sums[j * FRAGMENTS + i] = multiply_add(weights[i], tokens, sums[j * FRAGMENTS + i]);
        }
    }
}

void fragment_epilogue(uint first_tile, uint fragment) {
    UNROLL_FRAGMENTS for (uint at = 0; at < LINES * LINE_SUMS; at += 4) {
        uint line = at / LINE_SUMS, lane = fragment_lanes[0] + lane_line(line);
        uvec4 tokens;
        mat2x4 both;
        UNROLL for (uint i = 0; i < 4; i++) {
            tokens[i] = first_token + 16 * fragment + minor_line(lane_holder(), at % LINE_SUMS + i);
            UNROLL for (uint tile = 0; tile < 2; tile++) both[tile][i] = sums[fragment * FRAGMENTS + tile][sum_element(line, at % LINE_SUMS + i)];
        }
        UNROLL_FRAGMENTS for (uint tile = 0; tile < 2; tile++) tokens_epilogue(first_tile + tile, lane, tokens, both[tile], both[1]);
    }
}

void main() {
    if (!find_tokens(gl_WorkGroupID.x, TOKENS)) return;
    uint subgroup = (first_group + gl_WorkGroupID.y) * (THREADS / SUBGROUP) + subgroup_index(), first_tile = subgroup / 4 * 2;
    UNROLL for (uint i = 0; i < FRAGMENTS; i++) {
        fragment_places[i] = tile_place(first_tile + i);
        fragment_lanes[i] = subgroup % 4 * 16;
    }
    load_round(0);
    load_stage(0, 0);
    load_codebook();
    UNROLL for (uint i = 0; i < FRAGMENTS * TOKEN_FRAGMENTS; i++) sums[i] = NO_SUMS;

    LOOP for (uint round_index = 0; round_index < round_count(); round_index++) {
        take_round(round_index);
        UNROLL_FRAGMENTS for (uint stage = 0; stage < STAGES; stage++) {
            store_stage(round_index, stage);
            barrier();
            load_stage(round_index + (stage + 1) / STAGES, (stage + 1) % STAGES);
            if (stage == STAGES - 1) load_round(round_index + 1);
            multiply_stage(stage);
        }
    }
    UNROLL_FRAGMENTS for (uint fragment = 0; fragment < TOKEN_FRAGMENTS; fragment++) fragment_epilogue(first_tile, fragment);
}
