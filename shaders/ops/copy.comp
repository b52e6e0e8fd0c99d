#version 450

// Copies rows of floats. A workgroup takes one row.

layout(local_size_x_id = 0) in;

layout(push_constant) uniform Arguments { uint vectors; };

layout(binding = 0) readonly restrict buffer Count { uint token_count; };
layout(binding = 1) readonly restrict buffer Inputs { vec4 inputs[]; };
layout(binding = 2) writeonly restrict buffer Outputs { vec4 outputs[]; };

void main() {
    if (gl_WorkGroupID.x >= token_count) return;
    uint start = gl_WorkGroupID.x * vectors;
    for (uint at = start + gl_LocalInvocationID.x; at < start + vectors; at += gl_WorkGroupSize.x) outputs[at] = inputs[at];
}
