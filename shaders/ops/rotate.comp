#version 450
#extension GL_GOOGLE_include_directive : require

// Normalises and rotates queries and keys, and stores keys and values in the cache. A thread takes one chunk, and a
// workgroup as many whole heads as fit.
// A rotated pair is always written side by side: queries and keys then differ from the model's order in the same way,
// which their product does not notice.

#include "lib/common.glsl"
#include "lib/activation.glsl"
#include "lib/step.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 0) const uint CHUNKS = 16;
layout(constant_id = 1) const bool Q8 = false;
layout(constant_id = 2) const bool HAS_NORMS = false;

#include "lib/cache.glsl"

layout(push_constant) uniform Shape {
    uint query_heads;
    uint kv_heads;
    uint turning_pairs;
    uint halves; // pair i is values i and i + turning_pairs
    uint all_heads;     // without keys and values where the layer reads another's
    uint stride;        // of a projected row, in heads
    uint values_start;  // in that row: where the keys are, if one matrix makes both
    uint gates_start;   // in `queries`, or 0
    uint normed_heads;
    uint ring_pages;
    uint period;        // with `growth`, of the temperature
    float growth;
    float epsilon;
    float magnitude;
    float query_scale;
};

layout(binding = 1) readonly restrict buffer Projected { float projected[]; };
layout(binding = 2) readonly buffer Turns { uint turns[]; };
layout(binding = 3) readonly buffer Norms { float norms[]; };
layout(binding = 4) writeonly restrict buffer Queries { vec4 queries[]; };
layout(binding = 5) writeonly restrict buffer Keys { uint keys[]; };
layout(binding = 6) writeonly restrict buffer Values { uint values[]; };

shared float chunk_squares[64];
shared uint chunk_sizes[64];

// `angle` is in units of 2^-32 of a turn. Vulkan's own sin and cos may be wrong by 2^-11, so this takes whole quarter
// turns exactly and sums a series for the rest.
vec2 turn(vec2 pair, uint angle) {
    uint quarters = (angle + 0x20000000u) >> 30;
    float x = float(int(angle - (quarters << 30))) * (6.283185307179586 / 4294967296.0), xx = x * x;
    float sine = x * (1.0 - xx / 6.0 * (1.0 - xx / 20.0 * (1.0 - xx / 42.0)));
    float cosine = 1.0 - xx / 2.0 * (1.0 - xx / 12.0 * (1.0 - xx / 30.0 * (1.0 - xx / 56.0)));
    if (quarters % 2 == 1) pair = vec2(-pair.y, pair.x);
    if (quarters >= 2) pair = -pair;
    return pair * cosine + vec2(-pair.y, pair.x) * sine;
}

void store(bool is_key, uint at, uint word) {
    if (is_key) keys[at] = word;
    else values[at] = word;
}

// The scale of the block whose chunks belong to the four threads from this one.
float block_scale(uint thread) {
    uint largest = max(max(chunk_sizes[thread], chunk_sizes[thread + 1]), max(chunk_sizes[thread + 2], chunk_sizes[thread + 3]));
    return uintBitsToFloat(largest) / 127.0;
}

void store_bytes(bool is_key, uvec2 place, uint chunk, vec4 low, vec4 high) {
    uint first = gl_LocalInvocationID.x - chunk % 8;
    vec2 scales = vec2(block_scale(first), block_scale(chunk / 8 * 8 + 4 < CHUNKS ? first + 4 : first));
    uint word = pack_halves(scales.xyxy).x;
    if (chunk % 8 == 0) store(is_key, place.y, word);
    float inverse = inverse_or_zero(unpackHalf2x16(word >> chunk / 4 % 2 * 16).x);
    store(is_key, 2 * place.x, pack_bytes(clamp(roundEven(low * inverse), -127.0, 127.0)));
    store(is_key, 2 * place.x + 1, pack_bytes(clamp(roundEven(high * inverse), -127.0, 127.0)));
}

void main() {
    const uint HEADS = 64 / CHUNKS;
    uint row = gl_WorkGroupID.y, thread = gl_LocalInvocationID.x;
    if (row >= row_count) return;
    uint head = gl_WorkGroupID.x * HEADS + thread / CHUNKS, chunk = thread % CHUNKS;
    // Spare threads repeat a head as far as the barriers, and write nothing.
    bool real = thread < HEADS * CHUNKS && head < all_heads;
    head = min(head, all_heads - 1);
    bool is_query = head < query_heads, is_value = head >= query_heads + kv_heads;
    uint kv_head = head - query_heads - (is_value ? kv_heads : 0), query_stride = gates_start == 0 ? 1 : 2;
    uint column = is_query ? head * query_stride : kv_head + (is_value ? values_start : query_heads * query_stride);
    uint position = position_of(row), start = (row * stride + column) * 8 * CHUNKS;
    uint own_turning = is_value ? 0 : turning_pairs;

    vec2 pairs[4];
    uvec2 places[4];
    float squares = 0.0;
    UNROLL for (uint i = 0; i < 4; i++) {
        uint pair = 4 * chunk + i;
        places[i] = pair < own_turning && halves != 0 ? uvec2(pair, pair + turning_pairs) : uvec2(2 * pair, 2 * pair + 1);
        pairs[i] = vec2(projected[start + places[i].x], projected[start + places[i].y]);
        squares += dot(pairs[i], pairs[i]);
    }
    if (HAS_NORMS) {
        chunk_squares[thread] = squares;
        barrier();
        if (real && head < normed_heads) {
            squares = 0.0;
            UNROLL for (uint i = 0; i < CHUNKS; i++) squares += chunk_squares[thread - chunk + i];
            float inverse_size = inversesqrt(squares / float(8 * CHUNKS) + epsilon);
            uint first = is_query ? 0 : 8 * CHUNKS;
            UNROLL for (uint i = 0; i < 4; i++)
                pairs[i] *= inverse_size * (is_value ? vec2(1) : vec2(norms[first + places[i].x], norms[first + places[i].y]));
        }
    }
    UNROLL for (uint i = 0; i < 4; i++) {
        uint pair = 4 * chunk + i;
        vec2 turned = magnitude * turn(pairs[i], turns[min(pair, turning_pairs - 1)] * position);
        if (pair < own_turning) pairs[i] = turned;
    }

    vec4 low = vec4(pairs[0], pairs[1]), high = vec4(pairs[2], pairs[3]);
    if (real && is_query) {
        uint at = ((row * query_heads + head) * CHUNKS + chunk) * 2;
        float scale = query_scale * (1.0 + growth * log(float(position / period + 1)));
        queries[at] = low * scale;
        queries[at + 1] = high * scale;
        for (uint i = 0; gates_start != 0 && i < 2; i++) {
            uint gate = start + 8 * (CHUNKS + chunk) + 4 * i;
            vec4 gates = vec4(projected[gate], projected[gate + 1], projected[gate + 2], projected[gate + 3]);
            queries[gates_start + at + i] = sigmoid(gates);
        }
    }
    low = within_halves(low);
    high = within_halves(high);
    if (Q8) {
        chunk_sizes[thread] = max(largest_bits(low), largest_bits(high));
        barrier();
    }
    if (!real || is_query) return;
    uint slab = page_of(row, position / PAGE_TOKENS, ring_pages) * kv_heads + kv_head;
    uvec2 place = chunk_place(!is_value, slab, position % PAGE_TOKENS, chunk);
    if (Q8) {
        store_bytes(!is_value, place, chunk, low, high);
    } else {
        uvec4 words = uvec4(pack_halves(low), pack_halves(high));
        UNROLL for (uint i = 0; i < 4; i++) store(!is_value, 4 * place.x + i, words[i]);
    }
}
