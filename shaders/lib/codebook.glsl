// Formats whose quants are looked up. Lanes read the codebook all over, which shared memory serves best.

#define HAS_OFFSET false

layout(binding = 5) readonly restrict buffer Codebooks { uint codebooks[]; };

shared uint codebook[SHARES_CODEBOOK ? CODEBOOK_WORDS : 1];

// Every thread of the workgroup calls this together.
void load_codebook() {
    if (!SHARES_CODEBOOK) return;
    for (uint i = gl_LocalInvocationID.x; i < CODEBOOK_WORDS; i += gl_WorkGroupSize.x) codebook[i] = codebooks[codebook_start + i];
    barrier();
}

uint entry(uint index) { return SHARES_CODEBOOK ? codebook[index] : codebooks[codebook_start + index]; }

struct Step {
    Codes codes;
    Factors factors;
};

Step load_quants(uint span, uint lane, uint index) {
    uint place = span + SCALE_BYTES + index * 8 * BITS;
    Step step;
    UNROLL for (uint i = 0; i < BITS / 2; i++) step.codes.upper[i] = load16(place + 16 * i, lane);
#if BITS % 2 == 1
    step.codes.lower = load8(place + BITS / 2 * 16, lane);
#endif
    return step;
}

// Every form but integers takes its bytes unsigned, with 128 added.
void set_factors(inout Step step, Scales scales, uint index) {
    vec4 scale = step_scales(step.codes, scales, index);
    step.factors = Factors(scale, FORM == FLOATS ? -128.0 * scale : vec4(0));
}

uint step_quants(Step step, uint word) { return look_up(step.codes, word) ^ (FORM == BYTES ? 0u : 0x80808080u); }
