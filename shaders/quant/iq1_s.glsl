#include "lib/grids.glsl"
#define BITS 1
#define GROUP 32
#define CODEBOOK_WORDS 2048
#define SPAN_STEPS 4
#define SCALE_BYTES 18

struct Scales {
    uvec4 fields; // 16 bits a group: four points' high bits, a scale and a shift
    float factor;
};

Scales load_scales(uint span, uint lane) { return Scales(load16(span, lane), load_half(span + 16, lane)); }

vec4 step_scales(inout Codes codes, Scales scales, uint step) {
    codes.high = pick(scales.fields, step);
    return scales.factor * (0.125 + 0.25 * vec4(uvec4(codes.high) >> uvec4(12, 28, 12, 28) & 7u));
}

uint look_up(Codes codes, uint word) {
    uint high = codes.high >> word / 8 * 16, eight = word / 2 % 4;
    return shifted(entry(byte_of(codes.lower[word / 8], eight) | (high >> 3 * eight & 7u) << 8), high >> 15 & 1u, word);
}
