#include "lib/grids.glsl"
#define BITS 2
#define GROUP 16
#define CODEBOOK_WORDS 1024
#define SPAN_STEPS 4
#define SCALE_BYTES 10

struct Scales {
    uvec2 nibbles;
    float factor;
};

Scales load_scales(uint span, uint lane) { return Scales(load8(span, lane), load_half(span + 8, lane)); }
vec4 step_scales(inout Codes codes, Scales scales, uint step) { return scales.factor * (0.125 + 0.25 * nibbles(quarter(scales.nibbles, step))); }

uint look_up(Codes codes, uint word) {
    uint code = codes.upper[0][word / 4] >> word / 2 % 2 * 16;
    return with_signs(entry(2 * (code & 511u) + word % 2), with_parity(code >> 9), word);
}
