#include "lib/grids.glsl"
#define BITS 1
#define GROUP 16
#define CODEBOOK_WORDS 2048
#define SPAN_STEPS 4
#define SCALE_BYTES 24

struct Scales {
    uvec4 nibbles; // for each eight: its point's high bits, and a shift
    uvec2 fields;  // 16 bits a step: four scales, and a nibble of the factor
    float factor;
};

Scales load_scales(uint span, uint lane) {
    uvec2 fields = load8(span + 16, lane), bytes = fields >> 12 & 15u | fields >> 24 & 0xf0u;
    return Scales(load16(span, lane), fields, unpackHalf2x16(bytes.x | bytes.y << 8).x);
}

vec4 step_scales(inout Codes codes, Scales scales, uint step) {
    codes.high = pick(scales.nibbles, step);
    return scales.factor * (0.125 + 0.25 * vec4(uvec4(quarter(scales.fields, step)) >> uvec4(0, 3, 6, 9) & 7u));
}

uint look_up(Codes codes, uint word) {
    uint high = codes.high >> word / 2 * 4;
    return shifted(entry(byte_of(codes.lower[word / 8], word / 2 % 4) | (high & 7u) << 8), high >> 3 & 1u, word);
}
