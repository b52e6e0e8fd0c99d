// Lets the last of several workgroups finish their common work in the same dispatch. Each writes its part to the
// workspace and counts itself in. None waits for another, so the order in which the device runs them does not matter.
//
// The counters are the workspace's last words, and are zero between dispatches. The kernel defines WORKSPACE_BINDING.

layout(binding = WORKSPACE_BINDING) coherent buffer Workspace { uint workspace[]; };

// Only x is used. Every shared variable is whole vectors, since drivers pack them tightly and align none.
shared uvec4 last_arrival;

// Every thread of the workgroup calls this together. If it is true, the parts of all `count` workgroups can be read.
bool arrives_last(uint counter, uint count) {
    memoryBarrierBuffer();
    barrier();
    if (gl_LocalInvocationID.x == 0) {
        uint at = uint(workspace.length()) - 1 - counter;
        memoryBarrierBuffer();
        bool is_last = atomicAdd(workspace[at], 1) == count - 1;
        memoryBarrierBuffer();
        if (is_last) workspace[at] = 0;
        last_arrival.x = uint(is_last);
    }
    barrier();
    memoryBarrierBuffer();
    return last_arrival.x != 0;
}
