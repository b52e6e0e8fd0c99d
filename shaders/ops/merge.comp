#version 450
#extension GL_GOOGLE_include_directive : require

// Joins attention's parts, and prepares the result for the output projection.

#include "lib/prepare.glsl"
#include "lib/step.glsl"

// Parts whose loads go out together. One after another, their latency would rival the attention itself.
layout(constant_id = 2) const uint TOGETHER = 1;
layout(constant_id = 3) const uint HEAD_VECTORS = 32;

layout(push_constant) uniform Shape {
    uint vectors;
    uint pitch;
    uint most_parts;
    uint window;
    uint has_sinks;
    uint gates_start; // in `queries`, or 0
};

// [row][part][head]: the weighted values, then (largest score, total weight, unused, unused).
layout(binding = 2) readonly restrict buffer Parts { vec4 parts[]; };
layout(binding = 3) readonly buffer Sinks { float sinks[]; };
layout(binding = 4) readonly restrict buffer Queries { vec4 queries[]; };

uint count; // of the row's parts

vec4 source(uint vector) {
    uint row = gl_WorkGroupID.y;
    uint part_vectors = vectors / HEAD_VECTORS * (HEAD_VECTORS + 1);
    uint head = row * most_parts * part_vectors + vector / HEAD_VECTORS * (HEAD_VECTORS + 1);

    vec4 sum = vec4(0);
    float top = LOWEST, total = 0.0;
    if (has_sinks != 0) {
        top = sinks[vector / HEAD_VECTORS];
        total = 1.0;
    }
    LOOP for (uint start = 0; start < count; start += TOGETHER) {
        vec4 values[TOGETHER];
        vec2 softmaxes[TOGETHER];
        float largest = top;
        UNROLL for (uint i = 0; i < TOGETHER; i++) {
            uint first = head + min(start + i, count - 1) * part_vectors;
            values[i] = parts[first + vector % HEAD_VECTORS];
            softmaxes[i] = parts[first + HEAD_VECTORS].xy;
            largest = max(largest, softmaxes[i].x);
        }
        float shrink = weight_of(top, largest);
        top = largest;
        sum *= shrink;
        total *= shrink;
        UNROLL for (uint i = 0; i < TOGETHER; i++) {
            float weight = start + i < count ? weight_of(softmaxes[i].x, top) : 0.0;
            sum += weight * values[i];
            total += weight * softmaxes[i].y;
        }
    }
    return sum / total;
}

vec4 factors(uint vector) {
    if (gates_start == 0) return vec4(1);
    return queries[gates_start + gl_WorkGroupID.y * vectors + vector];
}

void main() {
    if (gl_WorkGroupID.y >= row_count) return;
    uint position = position_of(gl_WorkGroupID.y), pages = position / PAGE_TOKENS + 1 - first_page_of(position, window);
    count = div_ceil(pages, div_ceil(pages, most_parts));
    prepare_token(vectors, pitch);
}
