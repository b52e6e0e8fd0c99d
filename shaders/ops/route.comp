#version 450
#extension GL_GOOGLE_include_directive : require

// Chooses each token's experts, in a workgroup for each token.

#include "lib/common.glsl"

layout(local_size_x_id = 0) in;

layout(binding = 0) readonly buffer Count { uint token_count; };

#define ROUTE_BINDING 1
#define KERNEL_ARGUMENTS uint alone;
#include "lib/route.glsl"

void main() {
    if (gl_WorkGroupID.x < token_count) route_token(gl_WorkGroupID.x, alone != 0);
}
