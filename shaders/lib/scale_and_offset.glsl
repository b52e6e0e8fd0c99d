// Formats whose blocks of 32 have a scale and an offset. A span is two blocks.

#define GROUP 32
#define HAS_OFFSET true
#define SPAN_STEPS 1
#define SCALE_BYTES 8
#define Scales uvec2

Scales load_scales(uint span, uint lane) { return load8(span, lane); }

Factors step_factors(Scales scales, uint step) {
    vec4 both = vec4(unpackHalf2x16(scales.x), unpackHalf2x16(scales.y));
    return Factors(both.xzxz, both.ywyw);
}
