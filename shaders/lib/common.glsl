#ifndef COMMON
#define COMMON

#extension GL_EXT_control_flow_attributes : require

#define UNROLL [[unroll]]
#define LOOP [[dont_unroll]]

const uint TILE_ROWS = 64;
const uint PAGE_TOKENS = 64;

uint div_ceil(uint count, uint size) { return (count + size - 1) / size; }

// Not dot(), whose last addition would not merge with a product. Not fma(): GCN 1 has a fast multiply-add, but its fused
// one runs at a sixteenth of the rate.
float add_products(float sum, vec4 a, vec4 b) { return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

vec4 unsigned_bytes(uint word) { return vec4(uvec4(word, word >> 8, word >> 16, word >> 24) & 255u); }

vec4 signed_bytes(uint word) {
    int bits = int(word);
    return vec4(bitfieldExtract(bits, 0, 8), bitfieldExtract(bits, 8, 8), bitfieldExtract(bits, 16, 8), bits >> 24);
}

// `values` are whole, from -127 to 127.
uint pack_bytes(vec4 values) {
    uvec4 bytes = uvec4(ivec4(values)) & 255u;
    return bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24;
}

// A driver may truncate.
uvec2 pack_halves_roughly(vec4 values) { return uvec2(packHalf2x16(values.xy), packHalf2x16(values.zw)); }

// By their bits, since compilers may assume that no float is one.
bvec4 are_nan(vec4 values) { return greaterThan(floatBitsToUint(values) & 0x7fffffffu, uvec4(0x7f800000u)); }

// Rounds to nearest. A NaN is left alone, because rounding could carry it into the sign.
uvec2 pack_halves(vec4 values) {
    uvec4 bits = floatBitsToUint(values);
    vec4 rounded = uintBitsToFloat((bits + 0xfffu + (bits >> 13 & 1u)) & 0xffffe000u);
    return pack_halves_roughly(mix(rounded, values, are_nan(values)));
}

// A NaN stays one, so that it reaches the logits.
vec4 within_halves(vec4 values) { return mix(clamp(values, -65504.0, 65504.0), values, are_nan(values)); }

vec4 unpack_halves(uvec2 words) { return vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y)); }

// The largest magnitude, as bits. Among integers a NaN wins, so it reaches the logits instead of being rounded away.
uint largest_bits(vec4 values) {
    uvec4 sizes = floatBitsToUint(values) & 0x7fffffffu;
    return max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
}

float inverse_or_zero(float scale) { return scale > 1e-30 ? 1.0 / scale : 0.0; }

#endif
