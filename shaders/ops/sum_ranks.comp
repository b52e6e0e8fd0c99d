#version 450

// The end of a peer-to-peer all-reduce: adds the ranks' partial sums to the residual. Every card adds them in the order of
// the ranks, so all get the same bits.

layout(local_size_x_id = 0) in;

// Places and sizes are counted in vectors.
layout(push_constant) uniform Arguments {
    uint vectors;
    uint first_slot;
    uint slot_stride;
    uint ranks;
    float scale;
};

layout(binding = 0) readonly restrict buffer Inbox { vec4 inbox[]; };
layout(binding = 1) restrict buffer Residual { vec4 residual[]; };
// The next branch reads its input here, and replaces it with its partial sums.
layout(binding = 2) writeonly restrict buffer NextInput { vec4 next_input[]; };

void main() {
    uint vector = gl_GlobalInvocationID.x;
    if (vector >= vectors) return;
    precise vec4 sum = inbox[first_slot + vector];
    for (uint rank = 1; rank < ranks; rank++) sum += inbox[first_slot + rank * slot_stride + vector];
    precise vec4 values = residual[vector] + scale * sum;
    residual[vector] = values;
    next_input[vector] = values;
}
