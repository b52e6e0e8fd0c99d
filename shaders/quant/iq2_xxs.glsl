#include "lib/grids.glsl"
#define BITS 2
#define GROUP 32
#define CODEBOOK_WORDS 512
#define SPAN_STEPS 4
#define SCALE_BYTES 2
#define Scales float

Scales load_scales(uint span, uint lane) { return load_half(span, lane); }
vec4 step_scales(inout Codes codes, Scales scales, uint step) { return scales * (0.125 + 0.25 * vec4(codes.upper[0].ywyw >> 28)); }

uint look_up(Codes codes, uint word) {
    uint points = codes.upper[0][word / 8 * 2], signs = codes.upper[0][word / 8 * 2 + 1], eight = word / 2 % 4;
    return with_signs(entry(2 * byte_of(points, eight) + word % 2), with_parity(signs >> 7 * eight), word);
}
