// Chooses the experts of one token. Each thread counts the logits that beat its own, so nothing is sorted.

#include "lib/activation.glsl"
#include "lib/routes.glsl"

layout(push_constant) uniform Arguments {
    uint experts;
    uint used;
    uint stride; // more than `experts` where a gate for the dense part follows
    uint has_scales;
    float sharpness;
    KERNEL_ARGUMENTS
};

layout(binding = ROUTE_BINDING) readonly restrict buffer Logits { float logits[]; };
layout(binding = ROUTE_BINDING + 1) readonly buffer Scales { float scales[]; };
layout(binding = ROUTE_BINDING + 2) writeonly restrict buffer Routes { uint slot_count; uint tile_count; Route routes[]; };

// Keys whose loads go out together. The list is padded to it with keys that beat nothing.
const uint TOGETHER = 16;

shared uint keys[MAX_EXPERTS];
shared uint chosen[MAX_EXPERTS_USED];
shared float chosen_logits[MAX_EXPERTS_USED];

// A token that is `alone` needs no grouping: its choices are its slots and its tiles.
void route_token(uint token, bool alone) {
    uint thread = gl_LocalInvocationID.x, threads = gl_WorkGroupSize.x;
    // As integers even NaNs have an order, so every rank is given exactly once.
    for (uint expert = thread; expert < div_ceil(experts, TOGETHER) * TOGETHER; expert += threads) {
        uint bits = floatBitsToUint(logits[token * stride + min(expert, experts - 1)]);
        keys[expert] = expert >= experts ? 0 : bits >> 31 == 1 ? ~bits : bits | 0x80000000u;
    }
    barrier();
    for (uint expert = thread; expert < experts; expert += threads) {
        uint expert_key = keys[expert], rank = 0;
        for (uint start = 0; start < experts && rank < used; start += TOGETHER) {
            UNROLL for (uint i = 0; i < TOGETHER; i++) {
                uint other = keys[start + i];
                rank += uint(other > expert_key || other == expert_key && start + i < expert);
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
        if (alone) {
            routes[rank].token_of_slot = 0;
            routes[rank].slot_of_choice = rank;
            routes[rank].expert_of_tile = expert;
            routes[rank].first_of_tile = rank;
            routes[rank].end_of_tile = rank + 1;
        }
    }
    if (thread != 0) return;
    routes[token].side_weight_of_token = stride > experts ? sigmoid(vec4(logits[token * stride + stride - 1])).x : 1.0;
    if (alone) {
        slot_count = used;
        tile_count = used;
    }
}
