#version 450
#extension GL_GOOGLE_include_directive : require

// Chooses the experts of one token. Each thread counts the logits that beat its own, so nothing is sorted.

#include "lib/common.glsl"
#include "lib/activation.glsl"
#include "lib/routes.glsl"

layout(local_size_x_id = 0) in;

layout(push_constant) uniform Shape {
    uint experts;
    uint used;
    uint stride; // more than `experts` where a gate for the dense part follows
    uint has_scales;
    uint alone;  // a lone token's choices are its slots and its tiles, so they need no grouping
    float sharpness;
};

layout(binding = 0) readonly buffer Count { uint token_count; };
layout(binding = 1) readonly restrict buffer Logits { float logits[]; };
layout(binding = 2) readonly buffer Scales { float scales[]; };
layout(binding = 3) writeonly restrict buffer Routes { uint slot_count; uint tile_count; Route routes[]; };

// Keys whose loads go out together. The list is padded to it with keys that beat nothing.
const uint TOGETHER = 16;

shared uint keys[MAX_EXPERTS];
shared uint chosen[MAX_EXPERTS_USED];
shared float chosen_logits[MAX_EXPERTS_USED];

void main() {
    uint token = gl_WorkGroupID.x, thread = gl_LocalInvocationID.x, threads = gl_WorkGroupSize.x;
    if (token >= token_count) return;
    // As integers even NaNs have an order, so every rank is given exactly once.
    for (uint expert = thread; expert < div_ceil(experts, TOGETHER) * TOGETHER; expert += threads) {
        uint bits = floatBitsToUint(logits[token * stride + min(expert, experts - 1)]);
        keys[expert] = expert >= experts ? 0 : bits >> 31 == 1 ? ~bits : bits | 0x80000000u;
    }
    barrier();
    for (uint expert = thread; expert < experts; expert += threads) {
        uint own = keys[expert], rank = 0;
        for (uint start = 0; start < experts && rank < used; start += TOGETHER) {
            UNROLL for (uint i = 0; i < TOGETHER; i++) {
                uint other = keys[start + i];
                rank += uint(other > own || other == own && start + i < expert);
            }
        }
        if (rank < used) {
            chosen[rank] = expert;
            chosen_logits[rank] = logits[token * stride + expert] * sharpness;
        }
    }
    barrier();
    for (uint rank = thread; rank < used; rank += threads) {
        float total = 0.0;
        for (uint other = 0; other < used; other++) total += exp(max(chosen_logits[other] - chosen_logits[0], -80.0));
        uint choice = token * used + rank, expert = chosen[rank];
        float weight = exp(max(chosen_logits[rank] - chosen_logits[0], -80.0)) / total;
        if (has_scales != 0) weight *= scales[expert];
        routes[choice].expert_of_choice = expert;
        routes[choice].weight_of_choice = weight;
        if (alone != 0) {
            routes[rank].token_of_slot = 0;
            routes[rank].slot_of_choice = rank;
            routes[rank].expert_of_tile = expert;
            routes[rank].first_of_tile = rank;
            routes[rank].end_of_tile = rank + 1;
        }
    }
    if (thread != 0) return;
    routes[token].side_weight_of_token = stride > experts ? sigmoid(vec4(logits[token * stride + stride - 1])).x : 1.0;
    if (alone != 0) {
        slot_count = used;
        tile_count = used;
    }
}
