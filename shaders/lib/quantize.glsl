// The frame of a kernel that quantizes one token. The token is the workgroup's y; workgroups along x share out its
// values.

#include "lib/common.glsl"
#include "lib/quantized.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint FORM = FLOATS;

layout(binding = 1) writeonly restrict buffer Emitted { uint emitted[]; };

#include "lib/write_quantized.glsl"

shared float thread_values[gl_WorkGroupSize.x];
shared float eighths[8];

// Values 4 vector to 4 vector + 3 of the token, and what multiplies them. Each kernel defines these.
vec4 source(uint vector);
vec4 factors(uint vector);

float combine(float a, float b, bool largest) {
    return largest ? uintBitsToFloat(max(floatBitsToUint(a), floatBitsToUint(b))) : a + b;
}

// The sum or the largest of every thread's value. For the largest, none may be negative.
float over_workgroup(float value, bool largest) {
    uint thread = gl_LocalInvocationID.x;
    thread_values[thread] = value;
    barrier();
    if (thread < 8) {
        for (uint other = thread + 8; other < gl_WorkGroupSize.x; other += 8) value = combine(value, thread_values[other], largest);
        eighths[thread] = value;
    }
    barrier();
    value = eighths[0];
    UNROLL for (uint i = 1; i < 8; i++) value = combine(value, eighths[i], largest);
    return value;
}

void quantize_token(uint vectors, uint pitch) {
    uint thread = gl_LocalInvocationID.x, threads = gl_WorkGroupSize.x;
    float scale = 1.0;
    if (FORM == HALVES) {
        uint largest = 0;
        for (uint vector = thread; vector < vectors; vector += threads)
            largest = max(largest, largest_bits(source(vector) * factors(vector)));
        scale = over_workgroup(uintBitsToFloat(largest), true) / HALVES_PEAK;
    }
    // Matmuls read whole steps, so the last one is filled with zeros.
    uint padded = div_ceil(vectors, 16) * 16;
    LOOP for (uint start = gl_WorkGroupID.x * threads; start < padded; start += gl_NumWorkGroups.x * threads) {
        uint vector = start + thread;
        vec4 values = vec4(0), weights = vec4(0);
        if (vector < vectors) {
            values = source(vector);
            weights = factors(vector);
        }
        write_quantized(FORM, pitch, gl_WorkGroupID.y, vector, vector < padded, values, weights, scale);
    }
}
