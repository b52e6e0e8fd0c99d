// Matmuls of 16 by 16 fragments on matrix units, fed from registers. Vulkan does not say which lane holds which
// element, so ORDER is one that the probe has confirmed on the device.
//
// A matmul takes 16 major lines and 16 minor lines, each of 16 terms, and sums the terms' products for every pair of
// lines. A lane feeds LINES lines of each operand, and gets sums of the same major lines that it feeds. Where SHARES
// lanes feed one line, each gives other terms; a kernel may choose which, so long as both operands agree.

#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require

layout(constant_id = 1) const uint SUBGROUP = 32;
// Below RDNA3 it is NVIDIA's, and bits 0 to 2 say whether A, B and the sums have their middle two registers swapped.
layout(constant_id = 2) const uint ORDER = 0;
const uint RDNA3 = 8;

#include "lib/common.glsl"
#include "lib/subgroup.glsl"

const bool NVIDIA = ORDER < RDNA3;
const uint LINES = NVIDIA ? 2 : 1, SHARES = NVIDIA ? 4 : 1;
// Words of two halves that a lane feeds to a line, and its sums for a major line.
const uint PAIRS = 8 / SHARES, LINE_SUMS = 256 / SUBGROUP / LINES;
// Lanes that hold the sums of one major line.
const uint HOLDERS = 16 / LINE_SUMS;

// Words are [line][pair]. NVIDIA uses only four.
struct Operand {
    uint words[8];
};

#ifdef EMULATED
#include "lib/emulated_matrices.glsl"
#else
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#define MatrixA coopmat<float16_t, gl_ScopeSubgroup, 16, 16, gl_MatrixUseA>
#define MatrixB coopmat<float16_t, gl_ScopeSubgroup, 16, 16, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, 16, 16, gl_MatrixUseAccumulator>
#define NO_A MatrixA(0.0)
#define NO_B MatrixB(0.0)
#define NO_SUMS Sums(0.0)
#define HALVES_OF unpackFloat2x16
#define UNROLL_FRAGMENTS UNROLL
#endif

uint lane_line(uint line) { return NVIDIA ? subgroup_lane() / 4 + 8 * line : subgroup_lane() % 16; }
uint lane_share() { return subgroup_lane() % SHARES; }
uint lane_holder() { return NVIDIA ? subgroup_lane() % 4 : subgroup_lane() / 16; }
// The lane that is this holder of the same major lines.
uint holder_lane(uint holder) { return NVIDIA ? subgroup_lane() / 4 * 4 + holder : subgroup_lane() % 16 + 16 * holder; }
// The minor line of a holder's sum `index`.
uint minor_line(uint holder, uint index) { return NVIDIA ? 2 * holder + index % 2 + index / 2 * 8 : HOLDERS * index + holder; }

uint nvidia_register(uint usual, uint swap_bit) { return (ORDER >> swap_bit & 1) == 0 ? usual : usual / 2 + usual % 2 * 2; }

// The element of `Sums` that is sum `index` of the lane's major line `line`.
uint sum_element(uint line, uint index) { return NVIDIA ? 2 * nvidia_register(line + index / 2 * 2, 2) + index % 2 : index; }

// Lanes hold sums along the rows of A on NVIDIA, and along the columns of B on RDNA 3.
Sums multiply_add(Operand major, Operand minor, Sums sums) {
    MatrixA a = NO_A;
    MatrixB b = NO_B;
    UNROLL for (uint word = 0; word < LINES * PAIRS; word++) {
        uint in_a = NVIDIA ? nvidia_register(word / 2 + word % 2 * 2, 0) : word, in_b = NVIDIA ? nvidia_register(word, 1) : word;
        UNROLL for (uint i = 0; i < 2; i++) {
            a[2 * in_a + i] = HALVES_OF(NVIDIA ? major.words[word] : minor.words[word])[i];
            b[2 * in_b + i] = HALVES_OF(NVIDIA ? minor.words[word] : major.words[word])[i];
        }
    }
    return coopMatMulAdd(a, b, sums);
}
