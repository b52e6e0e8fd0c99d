#version 450
#extension GL_GOOGLE_include_directive : require

// Chooses the experts of a lone token, and quantizes their input with the weights of a deferred norm. Every slot holds
// that token whichever experts are chosen, so neither job waits for the other.
//
// Workgroups: y is the slot, and the one after the last slot routes.

#include "lib/quantize.glsl"

layout(binding = 2) readonly restrict buffer Inputs { vec4 inputs[]; };
layout(binding = 3) readonly buffer Weights { vec4 weights[]; };

#define ROUTE_BINDING 4
#define KERNEL_ARGUMENTS uint vectors;
#include "lib/route.glsl"

vec4 source(uint vector) { return inputs[vector]; }
vec4 factors(uint vector) { return weights[vector]; }

void main() {
    if (gl_WorkGroupID.y < used) quantize_token(vectors, used);
    else if (gl_WorkGroupID.x == 0) route_token(0, true);
}
