#version 450
#extension GL_GOOGLE_include_directive : require

// Normalises each run of `side`, gates it, and quantizes the result for a matmul.

#include "lib/quantize.glsl"
#include "lib/activation.glsl"

layout(constant_id = 2) const uint ACTIVATION = SILU;

layout(push_constant) uniform Arguments {
    uint vectors;
    uint pitch;
    uint run_vectors;
    uint stride; // of the gates, in floats, as is their column
    uint column;
    uint extras_stride; // in vectors, or 0
    uint extras_column;
    float epsilon;
};

layout(binding = 0) readonly buffer Count { uint token_count; };
layout(binding = 2) readonly restrict buffer Side { vec4 side[]; };
layout(binding = 3) readonly restrict buffer Gates { float gates[]; };
layout(binding = 4) readonly restrict buffer Weights { vec4 weights[]; };
layout(binding = 5) readonly buffer Extras { vec4 extras[]; };

vec4 source(uint vector) {
    uint token = gl_WorkGroupID.y, in_run = vector % run_vectors, first = token * vectors + vector - in_run;
    // A run is short and in the GPU's cache, so each thread sums it for itself and nothing waits at a barrier.
    vec4 squares = vec4(0);
    for (uint i = 0; i < run_vectors; i++) squares += side[first + i] * side[first + i];
    vec4 values = side[first + in_run] * weights[in_run] * inversesqrt(dot(squares, vec4(1)) / float(4 * run_vectors) + epsilon);
    if (extras_stride != 0) values = (values + extras[token * extras_stride + extras_column + vector]) * sqrt(0.5);
    uint at = token * stride + column + 4 * vector;
    return activated(ACTIVATION, vec4(gates[at], gates[at + 1], gates[at + 2], gates[at + 3]), values);
}

vec4 factors(uint vector) { return vec4(1); }

void main() {
    if (gl_WorkGroupID.y < token_count) quantize_token(vectors, pitch);
}
