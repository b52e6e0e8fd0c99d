// Quants are signed and sit at the top of their bytes, so unpacking needs no subtraction. Their upper bits and their
// lower bits are stored apart, in fields whose widths divide a byte.
#if BITS == 8
#define UPPER_BITS 8
#elif BITS >= 4
#define UPPER_BITS 4
#else
#define UPPER_BITS 2
#endif
#define LOWER_BITS (BITS - UPPER_BITS)

// Floats are made from unsigned bytes, which takes GCN 1 one instruction instead of two. Flipping each quant's top bit
// adds 128 to its byte.
#if FORM == 4
const uint FLIP = 0;
#else
const uint FLIP = 0xffffffffu / ((1u << UPPER_BITS) - 1u) << (UPPER_BITS - 1);
#endif

struct Step {
    uvec4 upper[UPPER_BITS / 2];
    uvec4 lower;
    Factors factors;
};

Step load_quants(uint span, uint lane, uint index) {
    uint place = span + SCALE_BYTES + index * 8 * BITS;
    Step step;
    UNROLL for (uint i = 0; i < UPPER_BITS / 2; i++) step.upper[i] = load16(place + 16 * i, lane) ^ FLIP;
#if LOWER_BITS == 2
    step.lower = load16(place + 8 * UPPER_BITS, lane);
#elif LOWER_BITS == 1
    step.lower = load8(place + 8 * UPPER_BITS, lane).xyxy;
#endif
    return step;
}

void set_factors(inout Step step, Scales scales, uint index) {
    step.factors = step_factors(scales, index);
    // Floats stay unsigned, as are the file's quants where it has an offset. The other forms are centred.
    if (HAS_OFFSET != (FORM == FLOATS)) step.factors.offset += step.factors.scale * float((HAS_OFFSET ? 1 : -1) << (BITS - 1));
    step.factors.scale *= 1.0 / float(1 << (8 - BITS));
}

// Takes field number `field` from the top of each byte, and puts it `below` bits from the top.
uint move_field(uint word, uint width, uint field, uint below) {
    uint moved = field * width >= below ? word << (field * width - below) : word >> (below - field * width);
    return moved & (((0xff00u >> width) & 0xffu) >> below) * 0x01010101u;
}

// The quants of weights 4 word to 4 word + 3.
uint step_quants(Step step, uint word) {
    uint upper = word % (2 * UPPER_BITS);
    uint quants = move_field(step.upper[upper / 4][upper % 4], UPPER_BITS, word / (2 * UPPER_BITS), 0);
#if LOWER_BITS > 0
    quants |= move_field(step.lower[word % (2 * LOWER_BITS)], LOWER_BITS, word / (2 * LOWER_BITS), UPPER_BITS);
#endif
    return quants;
}
