// What every product kernel shares: its arguments, and what becomes of its sums. The build defines FORM.

#include "lib/common.glsl"
#include "lib/prepared.glsl"
#include "lib/weights.glsl"

layout(local_size_x_id = 0) in;

layout(push_constant) uniform Shape {
    uint rows;   // of output
    uint tiles;
    uint spans;  // in a row
    uint pitch;  // tokens in the prepared buffer
    uint stride; // of the output
    uint column;
    uint finish;
    uint has_bias;
    // For matvec alone.
    uint emit;   // the form in which to prepare the output, or 0
    float epsilon;
    float inverse_columns;
};

const uint STORE = 0, ADD = 1, GATE = 2, GATE_PAIR = 3;
const uint VALUE_VECTORS = 16 / FORM, ENTRY_VECTORS = VALUE_VECTORS + 2;

layout(binding = 0) readonly buffer Count { uint token_count; };
layout(binding = 2) readonly restrict buffer Prepared { uvec4 prepared[]; };
layout(binding = 3) readonly buffer Bias { float bias[]; };
layout(binding = 4) restrict buffer Output { float outputs[]; };

// Tiles past the end repeat the last one, and their sums are dropped.
uint tile_place(uint tile) { return min(tile, tiles - 1) * spans * SPAN_BYTES; }

// What a token's sums are still to be multiplied by.
float token_scale(uint token) { return FORM == HALVES ? uintBitsToFloat(prepared[token * ENTRY_VECTORS + VALUE_VECTORS].x) : 1.0; }

vec4 silu(vec4 values) { return values / (1.0 + exp(-max(values, -80.0))); }

// Finishes four sums whose outputs are at `places`, and which already have their biases. `partners` are the sums of the
// same lanes in the next tile, which only GATE_PAIR uses. The loads go out together, ahead of any store.
vec4 finished(vec4 sums, vec4 partners, uvec4 places) {
    if (finish == STORE) return sums;
    vec4 others = partners;
    if (finish != GATE_PAIR) others = vec4(outputs[places.x], outputs[places.y], outputs[places.z], outputs[places.w]);
    if (finish == ADD) return sums + others;
    return finish == GATE ? silu(others) * sums : silu(sums) * others;
}

// Finishes four rows of a token, from `row`, which is in the matrix. Those past its end give zeros.
vec4 finish_rows(uint token, uint row, vec4 sums, vec4 partners, bool store) {
    uvec4 own = min(row + uvec4(0, 1, 2, 3), rows - 1), places = token * stride + column + own;
    if (has_bias != 0) sums += vec4(bias[own.x], bias[own.y], bias[own.z], bias[own.w]);
    vec4 values = finished(sums, partners, places);
    UNROLL for (uint i = 0; i < 4; i++) {
        if (row + i >= rows) values[i] = 0.0;
        else if (store) outputs[places[i]] = values[i];
    }
    return values;
}
