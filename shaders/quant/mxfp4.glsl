#include "lib/nibble_pairs.glsl"
#define SPAN_STEPS 1
#define SCALE_BYTES 2
#define Scales uint

Scales load_scales(uint span, uint lane) { return load2(span, lane); }

// 2^(exponent - 128). The two smallest are below the normal floats, and become zero.
vec4 step_scales(inout Codes codes, Scales scales, uint step) {
    return uintBitsToFloat(max(uvec2(scales, scales >> 8) & 255u, 1u) - 1u << 23).xyxy;
}
