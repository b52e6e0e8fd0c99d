#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_KHR_memory_scope_semantics : require

// Lists a few logits that include the `top` largest, so that the vocabulary need not cross the link.
//
// Each thread finds the largest of its own logits. The `top`-th largest of those is a threshold that at least `top`
// logits reach, and seldom many more. Workgroups: x is a part of the vocabulary, with a list of its own; y is the
// output row.

#include "lib/common.glsl"

layout(local_size_x_id = 0) in;

layout(push_constant) uniform Arguments {
    uint vocabulary;
    uint room; // entries in a list
};

layout(binding = 0) readonly restrict buffer OutputRows { uint output_row_count; uint top; };
layout(binding = 1) readonly restrict buffer Logits { uint logits[]; };
// [output row][part]: how many logits reached the threshold, then as many of them as fit, each a token and its logit.
layout(binding = 2) writeonly restrict buffer Lists { uvec2 lists[]; };

const uint TOGETHER = 8;
// Atomics have the device's scope by default, which a device that is opened with the Vulkan memory model may refuse.
#define IN_WORKGROUP gl_ScopeWorkgroup, gl_StorageSemanticsNone, gl_SemanticsRelaxed

shared uint bests[gl_WorkGroupSize.x];
shared uint threshold;
shared uint listed;

// Orders as the floats do. What is not finite comes first, so that the host sees it.
uint rank_of(uint bits) {
    if ((bits & 0x7f800000u) == 0x7f800000u) return 0xffffffffu;
    return bits >> 31 == 1 ? ~bits : bits | 0x80000000u;
}

void main() {
    if (gl_WorkGroupID.y >= output_row_count) return;
    uint thread = gl_LocalInvocationID.x, stride = gl_NumWorkGroups.x * gl_WorkGroupSize.x;
    uint row = gl_WorkGroupID.y * vocabulary, list = (gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x) * room;

    uint best = 0;
    LOOP for (uint start = gl_GlobalInvocationID.x; start < vocabulary; start += TOGETHER * stride) {
        UNROLL for (uint i = 0; i < TOGETHER; i++) {
            uint token = start + i * stride;
            best = max(best, rank_of(logits[row + (token < vocabulary ? token : start)]));
        }
    }
    bests[thread] = best;
    if (thread == 0) {
        threshold = 0xffffffffu;
        listed = 0;
    }
    barrier();
    uint better = 0;
    for (uint other = 0; other < gl_WorkGroupSize.x; other++) better += bests[other] > best ? 1 : 0;
    if (better < top) atomicMin(threshold, best, IN_WORKGROUP);
    barrier();

    uint least = threshold, end = best >= least ? vocabulary : 0;
    LOOP for (uint start = gl_GlobalInvocationID.x; start < end; start += TOGETHER * stride) {
        uint loaded[TOGETHER];
        UNROLL for (uint i = 0; i < TOGETHER; i++) loaded[i] = logits[row + min(start + i * stride, vocabulary - 1)];
        UNROLL for (uint i = 0; i < TOGETHER; i++) {
            uint token = start + i * stride;
            if (token >= vocabulary || rank_of(loaded[i]) < least) continue;
            uint place = atomicAdd(listed, 1, IN_WORKGROUP) + 1;
            if (place < room) lists[list + place] = uvec2(token, loaded[i]);
        }
    }
    barrier();
    if (thread == 0) lists[list] = uvec2(listed, 0);
}
