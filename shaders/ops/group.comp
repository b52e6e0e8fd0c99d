#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_KHR_memory_scope_semantics : require

// Sorts all tokens' choices by expert, in one workgroup, and cuts each expert's slots into tiles. The order within an
// expert varies from run to run, which no sum depends on.

#include "lib/common.glsl"
#include "lib/routes.glsl"

layout(local_size_x_id = 0) in;

layout(push_constant) uniform Arguments {
    uint experts;
    uint used;
    uint tile_bits; // log2 of the slots in a full tile
};

layout(binding = 0) readonly buffer Count { uint token_count; };
layout(binding = 1) restrict buffer Routes { uint slot_count; uint tile_count; Route routes[]; };

shared uint counts[MAX_EXPERTS];
shared uint starts[MAX_EXPERTS];

void main() {
    uint thread = gl_LocalInvocationID.x, threads = gl_WorkGroupSize.x, choices = token_count * used, tile_slots = 1 << tile_bits;
    for (uint expert = thread; expert < experts; expert += threads) counts[expert] = 0;
    barrier();
    // Only this thread reads these places back. The default scope would need a further feature beside cooperative matrices.
    for (uint choice = thread; choice < choices; choice += threads)
        routes[choice].slot_of_choice = atomicAdd(counts[routes[choice].expert_of_choice], 1, gl_ScopeWorkgroup, 0, 0);
    barrier();
    for (uint expert = thread; expert < experts; expert += threads) {
        uint start = 0, tile = 0;
        for (uint other = 0; other < expert; other++) {
            start += counts[other];
            tile += counts[other] + tile_slots - 1 >> tile_bits;
        }
        starts[expert] = start;
        uint end = start + counts[expert];
        for (uint first = start; first < end; first += tile_slots, tile++) {
            routes[tile].expert_of_tile = expert;
            routes[tile].first_of_tile = first;
            routes[tile].end_of_tile = min(first + tile_slots, end);
        }
        if (expert == experts - 1) {
            slot_count = choices;
            tile_count = tile;
        }
    }
    barrier();
    for (uint choice = thread; choice < choices; choice += threads) {
        uint slot = starts[routes[choice].expert_of_choice] + routes[choice].slot_of_choice;
        routes[choice].slot_of_choice = slot;
        routes[slot].token_of_slot = choice / used;
    }
}
