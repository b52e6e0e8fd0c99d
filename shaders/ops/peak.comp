#version 450
#extension GL_GOOGLE_include_directive : require

// The ceiling of prefill: each round is 64 of a family's multiplying instructions, in independent chains.

#if defined(COOPMAT)
#include "lib/cooperative.glsl"
#define Value Sums
#define NEXT(chain, other) coopMatMulAdd(lefts[i / 4 % 4], rights[i % 4], chain)
#define FIRST(value) value[0]
#elif FORM == 4
#extension GL_EXT_integer_dot_product : require
#define Value int
#define NEXT(chain, other) dotPacked4x8EXT(other, int(seed)) + chain
#define FIRST(value) value
#elif FORM == 2
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#define Value f16vec2
#define NEXT(chain, other) fma(other, f16vec2(seed), chain)
#define FIRST(value) value.x + value.y
#else
#define Value float
#define NEXT(chain, other) other * seed + chain
#define FIRST(value) value
#endif

#include "lib/common.glsl"

layout(local_size_x_id = 0) in;

layout(push_constant) uniform Arguments {
    uint rounds;
    float seed;
};

layout(binding = 0) writeonly restrict buffer Sink { float sink; };
layout(binding = 1) readonly restrict buffer Data { uvec4 data[]; };

const uint CHAINS = 16;

void main() {
    Value chains[CHAINS];
    UNROLL for (uint i = 0; i < CHAINS; i++) {
#if defined(COOPMAT)
        chains[i] = Value(seed + float(i));
#elif FORM == 2
        chains[i] = Value(gl_LocalInvocationID.x, i);
#else
        chains[i] = Value(gl_LocalInvocationID.x + i);
#endif
    }
#if defined(COOPMAT)
    Left lefts[4];
    Right rights[4];
    UNROLL for (uint i = 0; i < 4; i++) {
        coopMatLoad(lefts[i], data, 4 * i, 4, BY_ROWS);
        coopMatLoad(rights[i], data, 4 * i + 16, 4, BY_COLUMNS);
    }
#endif
    LOOP for (uint round = 0; round < rounds; round++) {
        UNROLL for (uint i = 0; i < 64; i++) {
#if defined(COOPMAT)
            // Keeps a compiler from working out a matmul only once.
            if (i % 4 == 0) lefts[i / 4 % 4] *= float16_t(seed);
#endif
            chains[i % CHAINS] = NEXT(chains[i % CHAINS], chains[(i + 1) % CHAINS]);
        }
    }
    float total = 0.0;
    UNROLL for (uint i = 0; i < CHAINS; i++) total += float(FIRST(chains[i]));
    // Never, but the compiler cannot know.
    if (total == seed - 0.5) sink = total;
}
