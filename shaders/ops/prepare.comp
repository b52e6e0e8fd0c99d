#version 450
#extension GL_GOOGLE_include_directive : require

// Makes the output of one product the input of the next.

#include "lib/prepare.glsl"

layout(push_constant) uniform Shape {
    uint vectors;
    uint pitch;
};

layout(binding = 0) readonly buffer Count { uint token_count; };
layout(binding = 2) readonly restrict buffer Wide { vec4 wide[]; };

vec4 source(uint vector) { return wide[gl_WorkGroupID.y * vectors + vector]; }

void main() {
    if (gl_WorkGroupID.y < token_count) write_prepared(vectors, pitch);
}
