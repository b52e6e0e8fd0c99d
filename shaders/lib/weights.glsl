// A repacked matrix is [tile][span][plane][row of the tile]. A plane holds 2 to 16 bytes of each row, so lanes that
// own adjacent rows read adjacent bytes. Places are counted in bytes of one row.

layout(binding = 1) readonly buffer Weights16 { uvec4 weights16[]; };
layout(binding = 1) readonly buffer Weights8 { uvec2 weights8[]; };
layout(binding = 1) readonly buffer Weights4 { uint weights4[]; };

uvec4 load16(uint place, uint lane) { return weights16[place * 4 + lane]; }
uvec2 load8(uint place, uint lane) { return weights8[place * 8 + lane]; }
uint load4(uint place, uint lane) { return weights4[place * 16 + lane]; }
uint load2(uint place, uint lane) { return load4(place, lane / 2) >> lane % 2 * 16; }
float load_half(uint place, uint lane) { return unpackHalf2x16(load2(place, lane)).x; }

// A step's 64 weights are scale * quant + offset, with one component for each group of the step.
struct Factors {
    vec4 scale;
    vec4 offset;
};

// Selects without indexing, which would put the vector in memory on some drivers.
uint pick(uvec4 words, uint index) { return index < 2 ? (index == 0 ? words.x : words.y) : (index == 2 ? words.z : words.w); }

// A step of a format with a codebook: its bytes in planes of 16 and of 8, and any bits that lie among the scales.
// The format turns them into scales with step_scales, and into four signed bytes with look_up.
struct Codes {
    uvec4 upper[2];
    uvec2 lower;
    uint high;
};

uint entry(uint index);

#include "quant/FORMAT.glsl"

#ifndef CODEBOOK_WORDS
void load_codebook() {}
#endif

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
#ifdef CODEBOOK_WORDS
#include "lib/codebook.glsl"
#else
#include "lib/bit_fields.glsl"
#endif

vec4 step_values(Step step, uint word) { return unsigned_bytes(step_quants(step, word)) - (FORM == FLOATS ? 0.0 : 128.0); }

uint group_of(uint word) { return word / (GROUP / 4); }

#endif

// Weights 4 word to 4 word + 3 of a step.
vec4 step_weights(Step step, uint word) {
#ifdef FLOAT_WEIGHTS
    return step_values(step, word);
#else
    return step_values(step, word) * step.factors.scale[group_of(word)] + step.factors.offset[group_of(word)];
#endif
}

#define SPAN_BYTES (SCALE_BYTES + SPAN_STEPS * 8 * BITS)
