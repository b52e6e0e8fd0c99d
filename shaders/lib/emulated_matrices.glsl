// Stands in for a card's 16 by 16 cooperative matrices, so that the kernels which depend on an order of elements run
// on any device. It follows the makers' tables of who holds what, and shares no code with lib/fragments.glsl.

// Numbered as ORDER is. The two differ while the probe tries a wrong order.
layout(constant_id = 3) const uint HARDWARE = 0;

#define MatrixA float[16]
#define MatrixB float[16]
#define Sums float[8]
#define NO_A float[](0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0)
#define NO_B NO_A
#define NO_SUMS float[](0, 0, 0, 0, 0, 0, 0, 0)
#define HALVES_OF unpackHalf2x16
// Unrolled, a kernel would take a software driver minutes to compile.
#define UNROLL_FRAGMENTS LOOP

// For each subgroup, A by rows and then B by columns, in pairs of halves. In every order a register holds such a pair.
shared uint emulated_pairs[gl_WorkGroupSize.x / SUBGROUP * 256];

// The row and the column of one of the lane's elements in A (0), B (1) or the sums (2).
uvec2 element_place(uint matrix, uint element) {
    uint lane = subgroup_lane();
    if (HARDWARE == RDNA3) {
        if (matrix == 0) return uvec2(lane % 16, element);
        return uvec2(matrix == 1 ? element : element * (SUBGROUP / 16) + lane / 16, lane % 16);
    }
    uint held = element / 2;
    if ((HARDWARE >> matrix & 1) == 1 && (held == 1 || held == 2)) held = 3 - held;
    uint across = lane % 4 * 2 + element % 2;
    if (matrix == 1) return uvec2(across + held % 2 * 8, lane / 4 + held / 2 * 8);
    return uvec2(lane / 4 + held % 2 * 8, across + held / 2 * 8);
}

Sums coopMatMulAdd(MatrixA a, MatrixB b, Sums sums) {
    uint first = subgroup_index() * 256, lane = subgroup_lane();
    barrier();
    UNROLL for (uint element = 0; element < (HARDWARE == RDNA3 ? 16 : 8); element += 2) {
        // On RDNA 3 every 16 lanes must hold the same. Taking elements from each in turn shows if they do not.
        if (HARDWARE == RDNA3 && element / 2 % (SUBGROUP / 16) != lane / 16) continue;
        uvec2 in_a = element_place(0, element), in_b = element_place(1, element);
        emulated_pairs[first + 8 * in_a.x + in_a.y / 2] = packHalf2x16(vec2(a[element], a[element + 1]));
        emulated_pairs[first + 128 + 8 * in_b.y + in_b.x / 2] = packHalf2x16(vec2(b[element], b[element + 1]));
    }
    barrier();
    UNROLL for (uint element = 0; element < 256 / SUBGROUP; element++) {
        uvec2 place = first + 8 * element_place(2, element) + uvec2(0, 128);
        float sum = sums[element];
        UNROLL for (uint pair = 0; pair < 8; pair++)
            sum += dot(unpackHalf2x16(emulated_pairs[place.x + pair]), unpackHalf2x16(emulated_pairs[place.y + pair]));
        sums[element] = sum;
    }
    return sums;
}
