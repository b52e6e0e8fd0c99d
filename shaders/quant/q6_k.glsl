#define BITS 6
#define GROUP 16
#define HAS_OFFSET false
#define SPAN_STEPS 4
#define SCALE_BYTES 18

struct Scales {
    uvec4 bytes; // a signed scale for each group
    float factor;
};

Scales load_scales(uint span, uint lane) { return Scales(load16(span, lane), load_half(span + 16, lane)); }

Factors step_factors(Scales scales, uint step) {
    return Factors(scales.factor * signed_bytes(pick(scales.bytes, step)), vec4(0));
}
