#version 450
#extension GL_GOOGLE_include_directive : require

// Joins attention's parts, and prepares the result for the output projection.

#include "lib/prepare.glsl"
#include "lib/step.glsl"

layout(push_constant) uniform Shape {
    uint vectors;
    uint pitch;
    uint head_vectors;
    uint most_parts;
};

// [row][part][head]: the weighted values, then (largest score, total weight, unused, unused).
layout(binding = 2) readonly restrict buffer Parts { vec4 parts[]; };

vec4 source(uint vector) {
    uint row = gl_WorkGroupID.y, position = position_of(row);
    uint count = position / PAGE_TOKENS / pages_per_part(position, most_parts) + 1;
    uint part_vectors = vectors / head_vectors * (head_vectors + 1);
    uint head = row * most_parts * part_vectors + vector / head_vectors * (head_vectors + 1);

    float top = parts[head + head_vectors].x;
    for (uint part = 1; part < count; part++) top = max(top, parts[head + part * part_vectors + head_vectors].x);
    vec4 sum = vec4(0);
    float total = 0.0;
    for (uint part = 0; part < count; part++) {
        vec2 softmax = parts[head + part * part_vectors + head_vectors].xy;
        float weight = exp(softmax.x - top);
        sum += weight * parts[head + part * part_vectors + vector % head_vectors];
        total += weight * softmax.y;
    }
    return sum / total;
}

void main() {
    if (gl_WorkGroupID.y < row_count) write_prepared(vectors, pitch);
}
