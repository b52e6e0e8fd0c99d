#define BITS 2
#define GROUP 16
#define HAS_OFFSET true
#define SPAN_STEPS 4
#define SCALE_BYTES 20

struct Scales {
    uvec4 nibbles; // a byte for each group: its scale below, its minimum above
    vec2 factors;
};

Scales load_scales(uint span, uint lane) { return Scales(load16(span, lane), unpackHalf2x16(load4(span + 16, lane))); }

Factors step_factors(Scales scales, uint step) {
    uint word = pick(scales.nibbles, step);
    return Factors(
        scales.factors.x * unsigned_bytes(word & 0x0f0f0f0fu),
        -scales.factors.y * unsigned_bytes(word >> 4 & 0x0f0f0f0fu));
}
