// Writes quantized activations to `emitted`, which the kernel declares. A thread takes four values, so eight threads
// make a block.

shared uint four_sizes[gl_WorkGroupSize.x];
shared vec2 four_totals[gl_WorkGroupSize.x];

// Every thread of the workgroup calls this together; `real` is the same for a block's threads.
// `precise` keeps the bits the same in every kernel, so that where a split falls does not change the result.
void write_quantized(uint form, uint pitch, uint token, uint vector, bool real, vec4 plain, vec4 weights, float scale) {
    uint thread = gl_LocalInvocationID.x, block_start = thread & ~7u;
    precise vec4 values = plain * weights;
    precise vec4 squares = plain * plain;
    four_sizes[thread] = largest_bits(values);
    // This also keeps the write to four_totals from overtaking the last call's reads.
    barrier();
    uint entry = 4 * (vector / 16 * pitch + token) * entry_vectors(form);
    if (real) {
        if (form == BYTES) {
            uint largest = 0;
            UNROLL for (uint i = 0; i < 8; i++) largest = max(largest, four_sizes[block_start + i]);
            scale = uintBitsToFloat(largest) * (1.0 / 127.0);
            values = roundEven(values * inverse_or_zero(scale));
            emitted[entry + vector % 16] = pack_bytes(values);
        } else if (form == HALVES) {
            values *= inverse_or_zero(scale);
            uvec2 words = pack_halves(values.xzyw);
            UNROLL for (uint i = 0; i < 2; i++) emitted[entry + vector % 16 * 2 + i] = words[i];
        } else {
            UNROLL for (uint i = 0; i < 4; i++) emitted[entry + vector % 16 * 4 + i] = floatBitsToUint(values[i]);
        }
        precise vec2 thread_totals = vec2(values.x + values.y + values.z + values.w, squares.x + squares.y + squares.z + squares.w);
        four_totals[thread] = thread_totals;
    }
    barrier();
    if (real && thread == block_start) {
        precise vec4 halves = vec4(0);
        UNROLL for (uint i = 0; i < 4; i++) halves += vec4(four_totals[thread + i], four_totals[thread + 4 + i]);
        precise vec4 totals = vec4(scale, halves.y + halves.w, halves.x + halves.z, halves.x);
        if (form == BYTES) totals.zw *= scale;
        uint first = entry + 4 * value_vectors(form) + vector / 8 % 2;
        UNROLL for (uint i = 0; i < 4; i++) emitted[first + 2 * i] = floatBitsToUint(totals[i]);
    }
}
