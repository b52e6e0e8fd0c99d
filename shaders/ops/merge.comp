#version 450
#extension GL_GOOGLE_include_directive : require

// Joins attention's parts, and quantizes the result for the output projection.

#include "lib/quantize.glsl"
#include "lib/batch.glsl"

layout(constant_id = 2) const uint TOGETHER = 1;
layout(constant_id = 3) const uint HEAD_VECTORS = 32;

layout(push_constant) uniform Arguments {
    uint vectors;
    uint pitch;
    uint most_parts;
    uint window;
    uint has_sinks;
    uint gates_start; // in `queries`, or 0
};

layout(binding = 2) readonly restrict buffer Parts { vec4 parts[]; };
layout(binding = 3) readonly buffer Sinks { float sinks[]; };
layout(binding = 4) readonly restrict buffer Queries { vec4 queries[]; };

#include "lib/merge.glsl"

uint count; // of the row's parts

vec4 source(uint vector) { return merged(gl_WorkGroupID.y * most_parts, count, vectors / HEAD_VECTORS, vector, has_sinks != 0); }

vec4 factors(uint vector) {
    if (gates_start == 0) return vec4(1);
    return queries[gates_start + gl_WorkGroupID.y * vectors + vector];
}

void main() {
    if (gl_WorkGroupID.y >= row_count) return;
    uint position = position_of(gl_WorkGroupID.y), pages = position / PAGE_TOKENS + 1 - first_page_of(position, window);
    count = div_ceil(pages, div_ceil(pages, most_parts));
    quantize_token(vectors, pitch);
}
