// Operations across a subgroup of SUBGROUP lanes, which the kernel declares. With SUBGROUP_OPERATIONS they are the
// device's, in full subgroups. Without it they go through shared memory, so that any device can run any size.
// Every thread of the workgroup calls them together.

#ifdef SUBGROUP_OPERATIONS

#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require

uint subgroup_index() { return gl_SubgroupID; }
uint subgroup_lane() { return gl_SubgroupInvocationID; }
float subgroup_max(float value) { return subgroupMax(value); }
float subgroup_sum(float value) { return subgroupAdd(value); }
uint subgroup_shuffle(uint value, uint lane) { return subgroupShuffle(value, lane); }

#else

uint subgroup_index() { return gl_LocalInvocationID.x / SUBGROUP; }
uint subgroup_lane() { return gl_LocalInvocationID.x % SUBGROUP; }

// Calls alternate between two halves, so that one barrier a call is enough.
shared uint lane_values[2 * gl_WorkGroupSize.x];
uint lane_values_half = 0;

// Returns where the subgroup's values start.
uint share_with_subgroup(uint value) {
    lane_values_half = gl_WorkGroupSize.x - lane_values_half;
    lane_values[lane_values_half + gl_LocalInvocationID.x] = value;
    barrier();
    return lane_values_half + subgroup_index() * SUBGROUP;
}

float subgroup_max(float value) {
    uint first = share_with_subgroup(floatBitsToUint(value));
    for (uint lane = 0; lane < SUBGROUP; lane++) value = max(value, uintBitsToFloat(lane_values[first + lane]));
    return value;
}

float subgroup_sum(float value) {
    uint first = share_with_subgroup(floatBitsToUint(value));
    float sum = 0.0;
    for (uint lane = 0; lane < SUBGROUP; lane++) sum += uintBitsToFloat(lane_values[first + lane]);
    return sum;
}

uint subgroup_shuffle(uint value, uint lane) { return lane_values[share_with_subgroup(value) + lane]; }

#endif
