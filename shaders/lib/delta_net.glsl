// What the kernels of a delta net share. A convolved row is its channels (queries, keys, values), and then for each
// value head its decay and its rate of correction.

#include "lib/common.glsl"
#include "lib/batch.glsl"

layout(constant_id = 0) const uint HEAD_VECTORS = 32;

layout(push_constant) uniform Arguments {
    uint key_heads;
    uint value_heads;
    uint taps;
    uint channels;
    uint projected_stride;
    uint convolved_vectors;
    float epsilon;
};

layout(binding = 1) readonly restrict buffer Projected { float projected[]; };
// [slot][tap][channel]
layout(binding = 2) restrict buffer History { vec4 history[]; };

// Four channels of the token that came `back` before a row's.
vec4 earlier_inputs(uint row, uint back, uint vector) {
    uint run = run_of(row), within_run = row - run_word(run, FIRST_ROW);
    if (back > position_of(row)) return vec4(0);
    if (back > within_run) return history[((run_word(run, STATE_BEFORE) + 1) * (taps - 1) + within_run - back) * (channels / 4) + vector];
    uint at = (row - back) * projected_stride + 4 * vector;
    return vec4(projected[at], projected[at + 1], projected[at + 2], projected[at + 3]);
}
