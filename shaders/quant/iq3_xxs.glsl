#include "lib/grids.glsl"
#define BITS 3
#define GROUP 32
#define CODEBOOK_WORDS 256
#define SPAN_STEPS 4
#define SCALE_BYTES 2
#define Scales float

Scales load_scales(uint span, uint lane) { return load_half(span, lane); }
vec4 step_scales(inout Codes codes, Scales scales, uint step) { return scales * (0.25 + 0.5 * vec4(codes.lower.xyxy >> 28)); }

uint look_up(Codes codes, uint word) {
    uint signs = with_parity(codes.lower[word / 8] >> word / 2 % 4 * 7);
    return with_signs(entry(byte_of(codes.upper[0][word / 4], word % 4)), signs, word);
}
