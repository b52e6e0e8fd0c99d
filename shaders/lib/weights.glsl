// A repacked matrix is [tile][span][plane][row of the tile]. A plane holds 2 to 16 bytes of each row, so lanes that
// own adjacent rows read adjacent bytes. Places are counted in bytes of one row.

layout(binding = 1) readonly buffer Weights16 { uvec4 weights16[]; };
layout(binding = 1) readonly buffer Weights8 { uvec2 weights8[]; };
layout(binding = 1) readonly buffer Weights4 { uint weights4[]; };

uvec4 load16(uint place, uint lane) { return weights16[place * 4 + lane]; }
uvec2 load8(uint place, uint lane) { return weights8[place * 8 + lane]; }
uint load4(uint place, uint lane) { return weights4[place * 16 + lane]; }
float load_half(uint place, uint lane) { return unpackHalf2x16(load4(place, lane / 2) >> lane % 2 * 16).x; }

// A step's 64 weights are scale * quant + offset, with one component for each group of the step.
struct Factors {
    vec4 scale;
    vec4 offset;
};

// Selects without indexing, which would put the vector in memory on some drivers.
uint pick(uvec4 words, uint index) { return index < 2 ? (index == 0 ? words.x : words.y) : (index == 2 ? words.z : words.w); }

#include "quant/FORMAT.glsl"

#ifdef FLOAT_WEIGHTS

#define SPAN_STEPS 1
#define SCALE_BYTES 0
#define Scales uint

struct Step {
    uint place;
    uint lane;
};

Scales load_scales(uint span, uint lane) { return 0; }
Step load_quants(uint span, uint lane, uint index) { return Step(span, lane); }
void set_factors(inout Step step, Scales scales, uint index) {}
vec4 step_values(Step step, uint word) { return load_values(step.place, step.lane, word); }

#else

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

vec4 step_values(Step step, uint word) { return unsigned_bytes(step_quants(step, word)) - (FORM == FLOATS ? 0.0 : 128.0); }

uint group_of(uint word) { return word / (GROUP / 4); }

#endif

Step load_step(uint span, uint lane, Scales scales, uint index) {
    Step step = load_quants(span, lane, index);
    set_factors(step, scales, index);
    return step;
}

// Weights 4 word to 4 word + 3 of a step.
vec4 step_weights(Step step, uint word) {
#ifdef FLOAT_WEIGHTS
    return step_values(step, word);
#else
    return step_values(step, word) * step.factors.scale[group_of(word)] + step.factors.offset[group_of(word)];
#endif
}

#define SPAN_BYTES (SCALE_BYTES + SPAN_STEPS * 8 * BITS)
