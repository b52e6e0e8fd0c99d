#version 450
#extension GL_GOOGLE_include_directive : require

// Matmuls for 2 to 16 tokens on matrix units. Subgroups share out the rows' length, and both operands go from memory
// through registers into fragments. Activations come as bytes, which the matmul before can quantize a block at a time.

layout(local_size_x_id = 0) in;

#include "lib/fragments.glsl"
#define KERNEL_CONSTANTS 8
#define INPUT_FORM 4
#include "lib/matmul.glsl"

layout(constant_id = 4) const uint TOKENS = 16;
layout(constant_id = 5) const uint FRAGMENTS = 2;
layout(constant_id = 6) const uint DEPTH = 1; // 2 for a paired matrix, whose sides have subgroups to themselves
layout(constant_id = 7) const bool NORMALIZES = false;

const uint THREADS = gl_WorkGroupSize.x, WIDTH = 16 * FRAGMENTS, SLICES = THREADS / SUBGROUP / DEPTH;
const bool SPLIT = false, PRELOADS = false;

#include "lib/fragment_weights.glsl"
#include "lib/matvec_epilogue.glsl"

shared uint thread_scales[THREADS];
shared float thread_squares[THREADS];
// Each token's largest block scale. Halves are counted in it, so that they neither overflow nor vanish.
shared float token_units[TOKENS];

uint entry_of(uint step, uint token) { return (step * pitch + min(first_token + token % TOKENS, end_token - 1)) * ENTRY_VECTORS; }

// Finds each token's unit and its squares.
void survey_tokens() {
    uint thread = gl_LocalInvocationID.x, largest = 0;
    float squares = 0.0;
    for (uint step = thread / TOKENS; step < step_count(); step += THREADS / TOKENS) {
        vec4 scales = uintBitsToFloat(quantized[entry_of(step, thread) + VALUE_VECTORS]);
        largest = max(largest, largest_bits(scales.xyxy));
        squares += scales.z + scales.w;
    }
    thread_scales[thread] = largest;
    thread_squares[thread] = squares;
    barrier();
    if (thread < TOKENS) {
        for (uint other = thread + TOKENS; other < THREADS; other += TOKENS) {
            largest = max(largest, thread_scales[other]);
            squares += thread_squares[other];
        }
        token_units[thread] = uintBitsToFloat(largest);
        for (uint slice = 0; slice < SLICES; slice++) slice_sums[squares_place(slice, thread)] = slice == 0 ? squares : 0.0;
    }
    barrier();
}

// A step of each token that the lane feeds, and what turns its two blocks into halves of at most HALVES_PEAK.
uvec4 token_bytes[LINES * 4];
vec2 token_scales[LINES];

void load_tokens(uint round_index) {
    bool is_in_row = round_index * SHARES + lane_share() < step_count();
    UNROLL for (uint line = 0; line < LINES; line++) {
        uint at = entry_of(step_of(round_index), lane_line(line));
        UNROLL for (uint i = 0; i < 4; i++) token_bytes[4 * line + i] = quantized[at + i];
        float factor = is_in_row ? HALVES_PEAK * inverse_or_zero(token_units[lane_line(line) % TOKENS]) : 0.0;
        token_scales[line] = uintBitsToFloat(quantized[at + VALUE_VECTORS].xy) * factor;
    }
}

Operand token_operand(uint matmul) {
    Operand operand;
    UNROLL for (uint word = 0; word < LINES * PAIRS; word++) {
        uint line = word / PAIRS, pair = matmul * PAIRS + word % PAIRS;
        uint bytes = token_bytes[4 * line + pair / 8][pair / 2 % 4] ^ 0x80808080u;
        operand.words[word] = packFloat2x16(even_bytes(bytes >> pair % 2 * 8) * f16vec2(token_scales[line][pair / 16]));
    }
    return operand;
}

void main() {
    if (!start_workgroup()) return;
    uint slice = subgroup_index() / DEPTH, side = subgroup_index() % DEPTH;
    Sums sums[FRAGMENTS];
    UNROLL for (uint i = 0; i < FRAGMENTS; i++) {
        fragment_places[i] = tile_place(first_row / TILE_ROWS * DEPTH + side);
        fragment_lanes[i] = first_row % TILE_ROWS + 16 * i;
        sums[i] = NO_SUMS;
    }
    load_round(slice);
    load_codebook();
    survey_tokens();

    LOOP for (uint first = 0; first < round_count(); first += SLICES) {
        load_tokens(first + slice);
        take_round(first + slice);
        load_round(first + slice + SLICES);
        UNROLL_FRAGMENTS for (uint matmul = 0; matmul < MATMULS; matmul++) {
            Operand tokens = token_operand(matmul);
            UNROLL_FRAGMENTS for (uint i = 0; i < FRAGMENTS; i++) sums[i] = multiply_add(weight_operand(i, matmul), tokens, sums[i]);
        }
    }

    UNROLL for (uint at = 0; at < LINES * LINE_SUMS; at++) {
        uint line = at / LINE_SUMS, index = at % LINE_SUMS, token = minor_line(lane_holder(), index);
        if (token >= TOKENS) continue;
        float unit = token_units[token] * (128.0 / HALVES_PEAK);
        UNROLL for (uint i = 0; i < FRAGMENTS; i++)
            slice_sums[sum_place(slice, token, side, 16 * i + lane_line(line))] = sums[i][sum_element(line, index)] * unit;
    }
    workgroup_epilogue();
}
