#version 450
#extension GL_GOOGLE_include_directive : require

// Makes floats the input of a product, perhaps through a root-mean-square norm.

#include "lib/prepare.glsl"

// A deferred norm only applies the weights: the product divides its sums by the root mean square.
const uint NO_NORM = 0, DEFERRED_NORM = 1, WHOLE_NORM = 2;
layout(constant_id = 2) const uint NORM = NO_NORM;

layout(push_constant) uniform Shape {
    uint vectors;
    uint pitch;
    uint stride;      // of the inputs, in vectors
    uint pick_stride; // of the list of rows to take, or 0 to take them in order
    float epsilon;
};

// The step, its picks or its routes.
layout(binding = 0) readonly buffer Count { uint token_count; uint unused; uint picks[]; };
layout(binding = 2) readonly restrict buffer Inputs { vec4 inputs[]; };
layout(binding = 3) readonly buffer Weights { vec4 weights[]; };

uint row_start;
float inverse_size = 1.0;

vec4 source(uint vector) { return inputs[row_start + vector]; }

vec4 factors(uint vector) {
    if (NORM == NO_NORM) return vec4(1);
    return weights[vector] * inverse_size;
}

void main() {
    if (gl_WorkGroupID.y >= token_count) return;
    row_start = gl_WorkGroupID.y * stride;
    if (pick_stride != 0) row_start = picks[gl_WorkGroupID.y * pick_stride] * stride;
    if (NORM == WHOLE_NORM) {
        float squares = 0.0;
        for (uint vector = gl_LocalInvocationID.x; vector < vectors; vector += gl_WorkGroupSize.x) {
            vec4 values = source(vector);
            squares += dot(values, values);
        }
        inverse_size = inversesqrt(over_workgroup(squares, false) / float(4 * vectors) + epsilon);
    }
    prepare_token(vectors, pitch);
}
