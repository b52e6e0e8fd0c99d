// Q4_K and Q5_K: two factors, then eight scales and eight minimums of six bits each.

#define GROUP 32
#define HAS_OFFSET true
#define SPAN_STEPS 4
#define SCALE_BYTES 16

struct Scales {
    vec2 factors;
    uvec2 early; // a byte for each of groups 0 to 3: scales in x, minimums in y
    uvec2 late;  // groups 4 to 7
};

Scales load_scales(uint span, uint lane) {
    uvec4 words = load16(span, lane);
    uvec2 late = (uvec2(words.w, words.w >> 4) & 0x0f0f0f0fu) | (words.yz >> 2 & 0x30303030u);
    return Scales(unpackHalf2x16(words.x), words.yz & 0x3f3f3f3fu, late);
}

Factors step_factors(Scales scales, uint step) {
    uvec2 bytes = (step < 2 ? scales.early : scales.late) >> step % 2 * 16;
    return Factors(scales.factors.x * unsigned_bytes(bytes.x), -scales.factors.y * unsigned_bytes(bytes.y));
}
