#version 450
#extension GL_GOOGLE_include_directive : require

// Normalises and rotates queries and keys, and stores keys and values in the cache. A thread takes one pair.
// A rotated pair is always written side by side: queries and keys then differ from the model's order in the same way,
// which their product does not notice.

#include "lib/common.glsl"
#include "lib/step.glsl"

layout(local_size_x = 64) in;

layout(push_constant) uniform Shape {
    uint query_heads;
    uint kv_heads;
    uint head_pairs;
    uint turning_pairs;
    uint halves; // pair i is values i and i + turning_pairs
    uint has_norms;
    float epsilon;
    float magnitude;
    float query_scale;
};

layout(binding = 1) readonly restrict buffer Projected { float projected[]; };
layout(binding = 2) readonly restrict buffer Turns { uint turns[]; };
layout(binding = 3) readonly restrict buffer Norms { float norms[]; };
layout(binding = 4) writeonly restrict buffer Queries { vec2 queries[]; };
// [page][head][eight values][token]: attention's lanes each take a key.
layout(binding = 5) writeonly restrict buffer Keys { uint keys[]; };
// [page][head][token][eight values]: attention's lanes each take eight values.
layout(binding = 6) writeonly restrict buffer Values { uint values[]; };

// Rounds to nearest first, because packHalf2x16 may truncate.
uint pack(vec2 pair) {
    uvec2 bits = floatBitsToUint(clamp(pair, -65504.0, 65504.0));
    return packHalf2x16(uintBitsToFloat((bits + 0xfffu + (bits >> 13 & 1u)) & 0xffffe000u));
}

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

void main() {
    uint row = gl_WorkGroupID.y, all_heads = query_heads + 2 * kv_heads;
    uint head = gl_GlobalInvocationID.x / head_pairs, pair = gl_GlobalInvocationID.x % head_pairs;
    if (row >= row_count || head >= all_heads) return;
    bool is_query = head < query_heads, is_value = head >= query_heads + kv_heads;
    bool turning = !is_value && pair < turning_pairs;
    uint position = position_of(row), start = (row * all_heads + head) * 2 * head_pairs;
    uvec2 places = turning && halves != 0 ? uvec2(pair, pair + turning_pairs) : uvec2(2 * pair, 2 * pair + 1);
    vec2 both = vec2(projected[start + places.x], projected[start + places.y]);

    if (has_norms != 0 && !is_value) {
        float squares = 0.0;
        for (uint at = start; at < start + 2 * head_pairs; at += 8) {
            UNROLL for (uint i = 0; i < 8; i++) squares += projected[at + i] * projected[at + i];
        }
        places += is_query ? 0 : 2 * head_pairs;
        both *= inversesqrt(squares / float(2 * head_pairs) + epsilon) * vec2(norms[places.x], norms[places.y]);
    }
    if (turning) both = magnitude * turn(both, turns[pair] * position);

    if (is_query) {
        queries[(row * query_heads + head) * head_pairs + pair] = both * query_scale;
        return;
    }
    uint page = page_of(table_of(row), position / PAGE_TOKENS), token = position % PAGE_TOKENS;
    uint page_start = (page * kv_heads + (head - query_heads) % kv_heads) * PAGE_TOKENS * head_pairs;
    if (is_value) values[page_start + token * head_pairs + pair] = pack(both);
    else keys[page_start + (pair / 4 * PAGE_TOKENS + token) * 4 + pair % 4] = pack(both);
}
