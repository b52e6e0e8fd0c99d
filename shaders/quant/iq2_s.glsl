#include "lib/grids.glsl"
#define BITS 2
#define GROUP 16
#define CODEBOOK_WORDS 2048
#define SPAN_STEPS 4
#define SCALE_BYTES 18

struct Scales {
    uvec4 fields; // the points' high bits, then the scales' nibbles
    float factor;
};

Scales load_scales(uint span, uint lane) { return Scales(load16(span, lane), load_half(span + 16, lane)); }

vec4 step_scales(inout Codes codes, Scales scales, uint step) {
    codes.high = quarter(scales.fields.xy, step);
    return scales.factor * (0.125 + 0.25 * nibbles(quarter(scales.fields.zw, step)));
}

uint look_up(Codes codes, uint word) {
    uint eight = word / 2, point = byte_of(codes.upper[0][eight / 4], eight % 4) | (codes.high >> 2 * eight & 3u) << 8;
    return with_signs(entry(2 * point + word % 2), codes.upper[0][2 + eight / 4] >> eight % 4 * 8, word);
}
