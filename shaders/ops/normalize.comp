#version 450
#extension GL_GOOGLE_include_directive : require

// Root-mean-square normalisation of the residual. Every workgroup of a token sums the whole row, which is cheaper
// than a second dispatch.

#include "lib/prepare.glsl"

layout(push_constant) uniform Shape {
    uint vectors;
    uint pitch;
    uint picked;
    float epsilon;
};

// `picks` is there only if `picked`.
layout(binding = 0) readonly buffer Count { uint token_count; uint picks[]; };
layout(binding = 2) readonly restrict buffer Residual { vec4 residual[]; };
layout(binding = 3) readonly restrict buffer Weights { vec4 weights[]; };

shared float eighths[8];

uint row_start;
float inverse_size;

vec4 source(uint vector) { return residual[row_start + vector] * inverse_size * weights[vector]; }

void main() {
    if (gl_WorkGroupID.y >= token_count) return;
    uint thread = gl_LocalInvocationID.x;
    row_start = gl_WorkGroupID.y * vectors;
    if (picked != 0) row_start = picks[gl_WorkGroupID.y] * vectors;

    float squares = 0.0;
    for (uint vector = thread; vector < vectors; vector += gl_WorkGroupSize.x) {
        vec4 values = residual[row_start + vector];
        squares += dot(values, values);
    }
    exchange[thread] = squares;
    barrier();
    if (thread < 8) {
        for (uint other = thread + 8; other < gl_WorkGroupSize.x; other += 8) squares += exchange[other];
        eighths[thread] = squares;
    }
    barrier();
    squares = 0.0;
    UNROLL for (uint i = 0; i < 8; i++) squares += eighths[i];
    inverse_size = inversesqrt(squares / float(4 * vectors) + epsilon);
    write_prepared(vectors, pitch);
}
