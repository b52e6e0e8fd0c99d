#include "lib/nibble_pairs.glsl"
#define SPAN_STEPS 1
#define SCALE_BYTES 4
#define Scales uint

Scales load_scales(uint span, uint lane) { return load4(span, lane); }
vec4 step_scales(inout Codes codes, Scales scales, uint step) { return unpackHalf2x16(scales).xyxy; }
