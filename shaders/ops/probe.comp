#version 450
#extension GL_GOOGLE_include_directive : require

// Multiplies two given matrices as if ORDER were the device's. The host knows the result, and so whether it is.

layout(local_size_x_id = 0) in;

#include "lib/fragments.glsl"

// The major and the minor lines, as [line][term], and then their sums as [major][minor].
layout(binding = 0) buffer Matrices { float terms[2 * 256]; float products[256]; };

Operand load_operand(uint first) {
    Operand operand;
    UNROLL for (uint word = 0; word < LINES * PAIRS; word++) {
        uint at = first + 16 * lane_line(word / PAIRS) + 2 * (lane_share() * PAIRS + word % PAIRS);
        operand.words[word] = packHalf2x16(vec2(terms[at], terms[at + 1]));
    }
    return operand;
}

void main() {
    Sums sums = NO_SUMS;
#ifndef EMULATED
    // Elements past the end of a matrix must not be touched.
    if (NO_A.length() != 2 * LINES * PAIRS || NO_B.length() != 2 * LINES * PAIRS || sums.length() != LINES * LINE_SUMS) return;
#endif
    sums = multiply_add(load_operand(0), load_operand(256), sums);
    UNROLL for (uint i = 0; i < LINES * LINE_SUMS; i++) {
        uint line = i / LINE_SUMS, index = i % LINE_SUMS;
        products[16 * lane_line(line) + minor_line(lane_holder(), index)] = sums[sum_element(line, index)];
    }
}
