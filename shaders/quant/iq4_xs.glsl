#include "lib/nibble_pairs.glsl"
#define SPAN_STEPS 4
#define SCALE_BYTES 8
#define Scales uvec2

Scales load_scales(uint span, uint lane) { return load8(span, lane); }

vec4 step_scales(inout Codes codes, Scales scales, uint step) {
    uvec2 low = uvec2(scales.y >> 8 * step) >> uvec2(0, 4) & 15u, high = uvec2(scales.x >> 16 + 4 * step) >> uvec2(0, 2) & 3u;
    return unpackHalf2x16(scales.x).x * (vec2(low | high << 4) - 32.0).xyxy;
}
