// Writes one token's prepared activations. A thread takes four values, so eight threads make a block.
// The token is the workgroup's y; workgroups along x share out its values.

#include "lib/common.glsl"
#include "lib/prepared.glsl"

layout(local_size_x_id = 0) in;

layout(binding = 1) writeonly restrict buffer Prepared { uint prepared[]; };

shared float exchange[gl_WorkGroupSize.x];
shared float four_sums[gl_WorkGroupSize.x];

// Values 4 vector to 4 vector + 3 of the token. Each kernel defines it.
vec4 source(uint vector);

void write_prepared(uint vectors, uint pitch) {
    uint thread = gl_LocalInvocationID.x, block_start = thread & ~7u;
    // Products read whole steps, so the last one is filled with zeros.
    uint padded = div_ceil(vectors, 16) * 16;
    LOOP for (uint start = gl_WorkGroupID.x * gl_WorkGroupSize.x; start < padded; start += gl_NumWorkGroups.x * gl_WorkGroupSize.x) {
        uint vector = start + thread;
        vec4 values = vec4(0);
        if (vector < vectors) values = source(vector);
        uint block = 4 * ((vector / 16 * pitch + gl_WorkGroupID.y) * STEP_VECTORS + vector / 8 % 2 * BLOCK_VECTORS);
        float scale = 1.0;
#if INT8
        // Compared as integers, so that a NaN wins and reaches the logits instead of being rounded away.
        uvec4 sizes = floatBitsToUint(values) & 0x7fffffffu;
        exchange[thread] = uintBitsToFloat(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)));
        barrier();
        uint largest = 0;
        UNROLL for (uint i = 0; i < 8; i++) largest = max(largest, floatBitsToUint(exchange[block_start + i]));
        scale = uintBitsToFloat(largest) / 127.0;
        values = roundEven(values * (scale > 1e-30 ? 1.0 / scale : 0.0));
        uvec4 bytes = uvec4(ivec4(values)) & 255u;
        if (vector < padded) prepared[block + thread % 8] = bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24;
#else
        if (vector < padded) {
            UNROLL for (uint i = 0; i < 4; i++) prepared[block + thread % 8 * 4 + i] = floatBitsToUint(values[i]);
        }
        barrier();
#endif
        // The barrier above also keeps this write from overtaking the last round's reads.
        four_sums[thread] = values.x + values.y + values.z + values.w;
        barrier();
        if (thread == block_start && vector < padded) {
            vec2 halves = vec2(0);
            UNROLL for (uint i = 0; i < 4; i++) halves += vec2(four_sums[thread + i], four_sums[thread + 4 + i]);
            uvec4 totals = floatBitsToUint(scale * vec4(1.0, halves.x + halves.y, halves));
            UNROLL for (uint i = 0; i < 4; i++) prepared[block + 4 * (BLOCK_VECTORS - 1) + i] = totals[i];
        }
    }
}
