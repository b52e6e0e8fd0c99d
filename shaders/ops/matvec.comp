#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_KHR_shader_subgroup_basic : require
#if FORM == 4
#extension GL_EXT_integer_dot_product : require
#endif

// Matmuls for a few tokens. A workgroup is LANES lanes wide, and its slices share out the length of their rows,
// because a matrix alone has too few rows to keep a card's memory busy.
//
// Workgroups: x is the rows, y the tokens, z the part of the rows' length.

#define KERNEL_CONSTANTS 11
#include "lib/matmul.glsl"
#include "lib/lane_sums.glsl"

layout(constant_id = 3) const uint LANES = 64;
layout(constant_id = 4) const uint SLICES = 1;
layout(constant_id = 5) const uint DEPTH = 1; // 2 for a paired matrix, whose sides have threads of their own
layout(constant_id = 6) const bool NORMALIZES = false;
// The size of the pipeline's full subgroups, which divides LANES, or 0. With it the compiler can see that a subgroup
// has one slice, and so one address for its activations.
layout(constant_id = 7) const uint SUBGROUP = 0;
// Steps whose loads are in flight at once: 1, 2 or 4.
layout(constant_id = 8) const uint TOGETHER = 1;
// For one token: whether several workgroups may share out the rows' length (split K), and whether what the sums are
// finished with is loaded before the weights.
layout(constant_id = 9) const bool SPLIT = false;
layout(constant_id = 10) const bool PRELOADS = false;

// Rows of output in a workgroup: a power of two, and at least a block.
const uint WIDTH = LANES * ROWS;

#include "lib/matvec_epilogue.glsl"

uint row_places[ROWS], row_lanes[ROWS];
float squares[TOKENS];

// Vectors from one step's activations to the next's. For a lone token the compiler can fold it into the loads' offsets.
uint step_stride() { return (TOKENS == 1 && !ROUTED ? 1 : pitch) * ENTRY_VECTORS; }

uvec4 activations(uint first, uint index) { return quantized[first + index]; }

void accumulate(Step steps[ROWS], uint first) {
    accumulate_step(steps, first);
    if (NORMALIZES) {
        UNROLL for (uint token = 0; token < TOKENS; token++) {
            vec2 block_squares = entry_scales(first, token).zw;
            squares[token] += block_squares.x + block_squares.y;
        }
    }
}

// Steps of one span, or `count` spans of one step, each the slice's next. All of their loads go out before any is used.
// `place` is the first span's within a row, and `first` is where its activations start.
void accumulate_together(uint place, uint first, Scales scales[ROWS], uint first_index, uint count) {
    const uint PLACE_STRIDE = SPAN_STEPS == 1 ? SLICES * SPAN_BYTES : 0, STEP_STRIDE = SPAN_STEPS == 1 ? SLICES : 1;
    Step loaded[TOGETHER * ROWS];
    Scales loaded_scales[TOGETHER * ROWS];
    UNROLL for (uint at = 0; at < count * ROWS; at++) {
        uint i = at / ROWS, row = at % ROWS, span = row_places[row] + place + i * PLACE_STRIDE;
        loaded_scales[at] = SPAN_STEPS == 1 ? load_scales(span, row_lanes[row]) : scales[row];
        loaded[at] = load_quants(span, row_lanes[row], (first_index + i) % SPAN_STEPS);
    }
    UNROLL for (uint i = 0; i < count; i++) {
        Step steps[ROWS];
        UNROLL for (uint row = 0; row < ROWS; row++) {
            steps[row] = loaded[i * ROWS + row];
            set_factors(steps[row], loaded_scales[i * ROWS + row], (first_index + i) % SPAN_STEPS);
        }
        accumulate(steps, first + (first_index + i * STEP_STRIDE) * step_stride());
    }
}

void accumulate_slice(uint slice) {
    uint first_span = slice, end_span = spans;
    if (SPLIT) {
        first_span += gl_WorkGroupID.z * split_spans;
        end_span = min((gl_WorkGroupID.z + 1) * split_spans, spans);
    }
    uint place = first_span * SPAN_BYTES, place_stride = SLICES * SPAN_BYTES, end = end_span * SPAN_BYTES;
    uint first = first_span * SPAN_STEPS * step_stride() + first_token * ENTRY_VECTORS, first_stride = SLICES * SPAN_STEPS * step_stride();
    Scales scales[ROWS];
#if SPAN_STEPS == 1
    if (TOGETHER > 1) {
        uint end_together = end - min((TOGETHER - 1) * place_stride, end);
        LOOP for (; place < end_together; place += TOGETHER * place_stride, first += TOGETHER * first_stride)
            accumulate_together(place, first, scales, 0, TOGETHER);
    }
    LOOP for (; place < end; place += place_stride, first += first_stride) accumulate_together(place, first, scales, 0, 1);
#else
    LOOP for (; place < end; place += place_stride, first += first_stride) {
        UNROLL for (uint row = 0; row < ROWS; row++) scales[row] = load_scales(row_places[row] + place, row_lanes[row]);
        if (TOGETHER == 1) {
            LOOP for (uint index = 0; index < SPAN_STEPS; index++) accumulate_together(place, first, scales, index, 1);
        } else {
            UNROLL for (uint index = 0; index < SPAN_STEPS; index += TOGETHER) accumulate_together(place, first, scales, index, TOGETHER);
        }
    }
#endif
}

void main() {
    if (!start_workgroup()) return;
    load_codebook();
    uint lane = gl_LocalInvocationID.x % LANES, team = SLICES * DEPTH == 1 ? 0 : gl_LocalInvocationID.x / LANES;
    if (SUBGROUP != 0) {
        lane = (gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID) % LANES;
        team = gl_SubgroupID * SUBGROUP / LANES;
    }
    uint slice = SLICES == 1 ? 0 : team / DEPTH, side = team % DEPTH;
    UNROLL for (uint row = 0; row < ROWS; row++) {
        row_places[row] = tile_place((first_row / TILE_ROWS + row * LANES / TILE_ROWS) * DEPTH + side);
        row_lanes[row] = first_row % TILE_ROWS + lane + row * LANES % TILE_ROWS;
    }

    clear_sums();
    UNROLL for (uint token = 0; token < TOKENS; token++) squares[token] = 0.0;
    accumulate_slice(slice);

    UNROLL for (uint i = 0; i < ROWS * TOKENS; i++) {
        uint row = i / TOKENS, token = i % TOKENS;
        slice_sums[sum_place(slice, token, side, row * LANES + lane)] = sums[i];
    }
    if (NORMALIZES && lane == 0 && side == 0) {
        UNROLL for (uint token = 0; token < TOKENS; token++) slice_sums[squares_place(slice, token)] = squares[token];
    }
    workgroup_epilogue();
}
