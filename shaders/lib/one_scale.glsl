// Formats whose blocks of 32 have a scale and nothing else. A span is two blocks.

#define GROUP 32
#define HAS_OFFSET false
#define SPAN_STEPS 1
#define SCALE_BYTES 4
#define Scales uint

Scales load_scales(uint span, uint lane) { return load4(span, lane); }
Factors step_factors(Scales scales, uint step) { return Factors(unpackHalf2x16(scales).xyxy, vec4(0)); }
