#version 450
#extension GL_GOOGLE_include_directive : require

// The part of a delta net that takes all tokens at once. A thread takes four channels, and a workgroup as many whole
// heads as fit.

layout(local_size_x = 64) in;

#include "lib/delta_net.glsl"
#include "lib/activation.glsl"

// The convolution as [channel][tap], then the decays' biases, then the decays.
layout(binding = 3) readonly restrict buffer Constants { float constants[]; };
layout(binding = 4) writeonly buffer Convolved16 { vec4 convolved[]; };
layout(binding = 4) writeonly buffer Convolved8 { vec2 convolved_pairs[]; };

shared float thread_squares[64];

// log(1 + x) is accurate only in absolute terms near 1, and a slow decay needs the relative accuracy.
float softplus(float value) {
    float small = exp(-min(abs(value), 80.0));
    return max(value, 0.0) + (small < 0.01 ? small * (1.0 - small * (0.5 - small / 3.0)) : log(1.0 + small));
}

vec2 decay_and_rate(uint row, uint head) {
    uint rates = (row + 1) * projected_stride - 2 * value_heads + head, bias_at = channels * taps + head;
    float decay = constants[bias_at + value_heads] * softplus(projected[rates + value_heads] + constants[bias_at]);
    return vec2(exp(max(decay, -80.0)), sigmoid(vec4(projected[rates])).x);
}

void main() {
    const uint HEADS = 64 / HEAD_VECTORS;
    uint row = gl_WorkGroupID.y, thread = gl_LocalInvocationID.x, all_heads = 2 * key_heads + value_heads;
    if (row >= row_count) return;
    uint head = gl_WorkGroupID.x * HEADS + thread / HEAD_VECTORS, in_head = thread % HEAD_VECTORS, vector = head * HEAD_VECTORS + in_head;
    bool real = thread < HEADS * HEAD_VECTORS && head < all_heads;
    vec4 values = vec4(0);
    for (uint tap = 0; real && tap < taps; tap++) {
        uint at = 4 * vector * taps + tap;
        vec4 weights = vec4(constants[at], constants[at + taps], constants[at + 2 * taps], constants[at + 3 * taps]);
        values += earlier_inputs(row, taps - 1 - tap, vector) * weights;
    }
    values *= sigmoid(values);
    thread_squares[thread] = dot(values, values);
    barrier();
    if (!real) return;
    if (head < 2 * key_heads) {
        float squares = 0.0;
        UNROLL for (uint i = 0; i < HEAD_VECTORS; i++) squares += thread_squares[thread - in_head + i];
        values *= inversesqrt((squares + epsilon) * (head < key_heads ? float(4 * HEAD_VECTORS) : 1.0));
    } else if (in_head == 0) {
        uint value_head = head - 2 * key_heads;
        convolved_pairs[2 * row * convolved_vectors + channels / 2 + value_head] = decay_and_rate(row, value_head);
    }
    convolved[row * convolved_vectors + vector] = values;
}
