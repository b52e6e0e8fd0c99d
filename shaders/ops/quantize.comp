#version 450
#extension GL_GOOGLE_include_directive : require

// Makes floats the input of a matmul, perhaps through a norm.

#include "lib/quantize.glsl"

// A deferred RMSNorm only applies the weights: the matmul divides its sums by the root mean square. The general norm can
// subtract the mean, as LayerNorm does, and add biases.
const uint NO_NORM = 0, DEFERRED_RMS_NORM = 1, RMS_NORM = 2, GENERAL_NORM = 3;
layout(constant_id = 2) const uint NORM = NO_NORM;

layout(push_constant) uniform Arguments {
    uint vectors;
    uint pitch;
    uint stride;      // of the inputs, in vectors
    uint list_stride; // of the list of rows to take, or 0 to take them in order
    float epsilon;
    uint subtracts_mean;
    uint has_bias;    // the biases follow the weights
};

// The batch, its output rows or its routes.
layout(binding = 0) readonly buffer Count { uint token_count; uint unused; uint listed_rows[]; };
layout(binding = 2) readonly restrict buffer Inputs { vec4 inputs[]; };
layout(binding = 3) readonly buffer Weights { vec4 weights[]; };

uint row_start;
float mean = 0.0, inverse_size = 1.0;

vec4 centred(uint vector) { return NORM == GENERAL_NORM ? inputs[row_start + vector] - mean : inputs[row_start + vector]; }

vec4 source(uint vector) {
    if (NORM != GENERAL_NORM) return centred(vector);
    return centred(vector) * inverse_size * weights[vector] + (has_bias != 0 ? weights[vectors + vector] : vec4(0));
}

vec4 factors(uint vector) {
    if (NORM == NO_NORM || NORM == GENERAL_NORM) return vec4(1);
    return weights[vector] * inverse_size;
}

void main() {
    if (gl_WorkGroupID.y >= token_count) return;
    row_start = gl_WorkGroupID.y * stride;
    if (list_stride != 0) row_start = listed_rows[gl_WorkGroupID.y * list_stride] * stride;
    if (NORM == GENERAL_NORM && subtracts_mean != 0) {
        float sum = 0.0;
        for (uint vector = gl_LocalInvocationID.x; vector < vectors; vector += gl_WorkGroupSize.x)
            sum += dot(inputs[row_start + vector], vec4(1));
        mean = over_workgroup(sum, false) / float(4 * vectors);
    }
    if (NORM >= RMS_NORM) {
        float squares = 0.0;
        for (uint vector = gl_LocalInvocationID.x; vector < vectors; vector += gl_WorkGroupSize.x) {
            vec4 values = centred(vector);
            squares += dot(values, values);
        }
        inverse_size = inversesqrt(over_workgroup(squares, false) / float(4 * vectors) + epsilon);
    }
    quantize_token(vectors, pitch);
}
