#include "lib/grids.glsl"
#define BITS 3
#define GROUP 32
#define CODEBOOK_WORDS 512
#define SPAN_STEPS 4
#define SCALE_BYTES 14

struct Scales {
    uvec2 ninth_bits;
    uint nibbles;
    float factor;
};

Scales load_scales(uint span, uint lane) { return Scales(load8(span, lane), load4(span + 8, lane), load_half(span + 12, lane)); }

vec4 step_scales(inout Codes codes, Scales scales, uint step) {
    codes.high = quarter(scales.ninth_bits, step);
    return scales.factor * (1.0 + 2.0 * nibbles(scales.nibbles >> 8 * step));
}

uint look_up(Codes codes, uint word) {
    uint point = byte_of(codes.upper[0][word / 4], word % 4) | (codes.high >> word & 1u) << 8;
    return with_signs(entry(point), codes.lower[word / 8] >> word / 2 % 4 * 8, word);
}
