#define BITS 3
#define GROUP 16
#define HAS_OFFSET false
#define SPAN_STEPS 4
#define SCALE_BYTES 14

struct Scales {
    uvec2 low; // the low four bits of each group's scale
    uint high; // the high two
    float factor;
};

Scales load_scales(uint span, uint lane) {
    return Scales(load8(span, lane), load4(span + 8, lane), load_half(span + 12, lane));
}

Factors step_factors(Scales scales, uint step) {
    uint low = (step % 2 == 0 ? scales.low.x : scales.low.y) >> step / 2 * 4 & 0x0f0f0f0fu;
    uint high = scales.high >> step * 2 & 0x03030303u;
    return Factors(scales.factor * (unsigned_bytes(low | high << 4) - 32.0), vec4(0));
}
