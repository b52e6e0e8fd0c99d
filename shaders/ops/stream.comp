#version 450
#extension GL_GOOGLE_include_directive : require

// The ceiling of decoding: reads a buffer once, and does next to nothing with it.

#include "lib/common.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint TOGETHER = 4;

layout(push_constant) uniform Arguments { uint rounds; };

layout(binding = 0) readonly restrict buffer Data { uvec4 data[]; };
layout(binding = 1) writeonly restrict buffer Sink { uint sink; };

void main() {
    uint threads = gl_WorkGroupSize.x, at = gl_WorkGroupID.x * rounds * TOGETHER * threads + gl_LocalInvocationID.x;
    uvec4 all = uvec4(0);
    LOOP for (uint round = 0; round < rounds; round++, at += TOGETHER * threads) {
        UNROLL for (uint i = 0; i < TOGETHER; i++) all ^= data[at + i * threads];
    }
    // Next to never, but the compiler cannot know.
    if (all == uvec4(1, 2, 3, 4)) sink = 0;
}
