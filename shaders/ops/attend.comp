#version 450
#extension GL_GOOGLE_include_directive : require

// Flash attention over the paged cache. A workgroup reads each key and value of one head once for all of its slots:
// HEADS query heads in each of ROWS rows. It takes a page at a time, with its 64 threads in three different roles.
//
// Workgroups: x is the part of the context, y the query heads, z the rows. With ROWS > 1 there is one part.

#include "lib/common.glsl"
#include "lib/step.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 0) const uint CHUNKS = 16; // runs of eight values in a head
layout(constant_id = 1) const uint HEADS = 4;
layout(constant_id = 2) const uint ROWS = 1;
// Powers of two. CHUNKS * SLOT_GROUPS * KEY_GROUPS and SLOTS * SHARES are at most 64.
layout(constant_id = 3) const uint SLOT_GROUPS = 1;
layout(constant_id = 4) const uint KEY_GROUPS = 4;
layout(constant_id = 5) const uint SHARES = 8;
// Whether queries pass through shared memory. Cards with scalar loads do better without.
layout(constant_id = 6) const bool STAGED = false;

layout(push_constant) uniform Shape {
    uint query_heads;
    uint kv_heads;
    uint first_row_group;
};

layout(binding = 1) readonly restrict buffer Queries { vec4 queries[]; };
layout(binding = 2) readonly restrict buffer Keys { uvec4 keys[]; };
layout(binding = 3) readonly restrict buffer Values { uvec4 values[]; };
// As merge.comp reads them.
layout(binding = 4) writeonly restrict buffer Parts { vec4 parts[]; };

const uint SLOTS = HEADS * ROWS;
const uint OWN_SLOTS = (SLOTS + SLOT_GROUPS - 1) / SLOT_GROUPS;
const uint PITCH = PAGE_TOKENS + 1; // odd, which spreads the slots over the memory banks
const float LOWEST = -1e30;

shared vec4 staged[STAGED ? SLOTS * 2 * CHUNKS : 1];
shared float weights[SLOTS * PITCH];
shared float share_values[64];
shared float kept[SLOTS];
shared vec4 group_sums[KEY_GROUPS > 1 ? 128 : 1];

// The run of rows in hand, which belong to one sequence.
uint first_row, last_row;

// Slots past the run repeat its last row, and are not written.
uint row_of(uint slot) { return min(first_row + slot / HEADS, last_row); }
uint head_of(uint slot) { return gl_WorkGroupID.y * HEADS + slot % HEADS; }
bool is_real(uint slot) { return slot < SLOTS && first_row + slot / HEADS <= last_row; }
uint query_start(uint slot) { return (row_of(slot) * query_heads + head_of(slot)) * 2 * CHUNKS; }

uint part_start(uint slot) {
    return ((row_of(slot) * gl_NumWorkGroups.x + gl_WorkGroupID.x) * query_heads + head_of(slot)) * (2 * CHUNKS + 1);
}

vec4 query(uint slot, uint vector) {
    return STAGED ? staged[slot * 2 * CHUNKS + vector] : queries[query_start(slot) + vector];
}

vec4 widen(uvec2 words) { return vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y)); }

// First role: a thread scores one key against every slot.
void score(uint page_start, uint first_position) {
    uint key = gl_LocalInvocationID.x;
    float scores[SLOTS];
    UNROLL for (uint slot = 0; slot < SLOTS; slot++) scores[slot] = 0.0;
    // Few slots leave little work to hide a load behind, so several loads go out together.
    const uint TOGETHER = SLOTS > 8 ? 1 : CHUNKS % 4 == 0 ? 4 : 1;
    LOOP for (uint start = 0; start < CHUNKS; start += TOGETHER) {
        UNROLL for (uint i = 0; i < TOGETHER; i++) {
            uvec4 words = keys[page_start + (start + i) * PAGE_TOKENS + key];
            vec4 low = widen(words.xy), high = widen(words.zw);
            UNROLL for (uint slot = 0; slot < SLOTS; slot++) {
                vec4 query_low = query(slot, 2 * (start + i)), query_high = query(slot, 2 * (start + i) + 1);
                UNROLL for (uint j = 0; j < 4; j++) scores[slot] += low[j] * query_low[j];
                UNROLL for (uint j = 0; j < 4; j++) scores[slot] += high[j] * query_high[j];
            }
        }
    }
    uint first_row_position = position_of(first_row);
    UNROLL for (uint slot = 0; slot < SLOTS; slot++) {
        bool visible = first_position + key <= first_row_position + row_of(slot) - first_row;
        weights[slot * PITCH + key] = visible ? scores[slot] : LOWEST;
    }
}

// Second role: SHARES threads turn a slot's scores into weights. Each keeps the slot's largest score so far, and its
// own share of the total weight.
void weigh(inout float top, inout float total) {
    uint thread = gl_LocalInvocationID.x, slot = thread / SHARES, first = slot * PITCH + thread % SHARES;
    if (slot < SLOTS) {
        float largest = top;
        for (uint key = 0; key < PAGE_TOKENS; key += SHARES) largest = max(largest, weights[first + key]);
        share_values[thread] = largest;
    }
    barrier();
    if (slot < SLOTS) {
        float largest = top;
        UNROLL for (uint share = 0; share < SHARES; share++) largest = max(largest, share_values[slot * SHARES + share]);
        float shrink = exp(max(top - largest, -100.0));
        top = largest;
        total *= shrink;
        if (thread % SHARES == 0) kept[slot] = shrink;
        for (uint key = 0; key < PAGE_TOKENS; key += SHARES) {
            float score = weights[first + key];
            float weight = score < top - 80.0 ? 0.0 : exp(score - top);
            weights[first + key] = weight;
            total += weight;
        }
    }
}

// Third role: a thread sums eight values of its group's keys for its group's slots.
uint own_chunk, own_first_slot, own_key_group;
vec4 sums[2 * OWN_SLOTS];

uint own_slot(uint index) { return min(own_first_slot + index, SLOTS - 1); }

void add_value(uvec4 words, uint key) {
    vec4 low = widen(words.xy), high = widen(words.zw);
    UNROLL for (uint i = 0; i < OWN_SLOTS; i++) {
        float weight = weights[own_slot(i) * PITCH + key];
        sums[2 * i] += weight * low;
        sums[2 * i + 1] += weight * high;
    }
}

// Reads no value past `key_count`: unwritten memory may hold NaNs, which a weight of zero would not cancel.
void mix_values(uint page_start, uint key_count) {
    if (own_key_group >= KEY_GROUPS) return;
    UNROLL for (uint i = 0; i < 2 * OWN_SLOTS; i++) sums[i] *= kept[own_slot(i / 2)];
    uint key = own_key_group, first = page_start + own_chunk;
    LOOP for (; key + 3 * KEY_GROUPS < key_count; key += 4 * KEY_GROUPS) {
        uvec4 words[4];
        UNROLL for (uint i = 0; i < 4; i++) words[i] = values[first + (key + i * KEY_GROUPS) * CHUNKS];
        UNROLL for (uint i = 0; i < 4; i++) add_value(words[i], key + i * KEY_GROUPS);
    }
    LOOP for (; key < key_count; key += KEY_GROUPS) add_value(values[first + key * CHUNKS], key);
}

void write_part(float top, float total) {
    uint thread = gl_LocalInvocationID.x;
    share_values[thread] = total;
    barrier();
    if (thread % SHARES == 0 && is_real(thread / SHARES)) {
        UNROLL for (uint share = 1; share < SHARES; share++) total += share_values[thread + share];
        parts[part_start(thread / SHARES) + 2 * CHUNKS] = vec4(top, total, 0.0, 0.0);
    }
    UNROLL for (uint i = 0; i < OWN_SLOTS; i++) {
        vec4 low = sums[2 * i], high = sums[2 * i + 1];
        if (KEY_GROUPS > 1) {
            group_sums[thread] = low;
            group_sums[64 + thread] = high;
            barrier();
            if (own_key_group == 0) {
                UNROLL for (uint group = 1; group < KEY_GROUPS; group++) {
                    low += group_sums[thread + group * CHUNKS * SLOT_GROUPS];
                    high += group_sums[64 + thread + group * CHUNKS * SLOT_GROUPS];
                }
            }
            barrier();
        }
        if (own_key_group == 0 && is_real(own_first_slot + i)) {
            uint at = part_start(own_first_slot + i) + 2 * own_chunk;
            parts[at] = low;
            parts[at + 1] = high;
        }
    }
}

void attend_run() {
    uint last_position = position_of(last_row), table = table_of(first_row);
    uint own_pages = pages_per_part(last_position, gl_NumWorkGroups.x), first_page = gl_WorkGroupID.x * own_pages;
    uint end_page = min(first_page + own_pages, last_position / PAGE_TOKENS + 1);
    if (first_page >= end_page) return;
    if (STAGED) {
        for (uint i = gl_LocalInvocationID.x; i < SLOTS * 2 * CHUNKS; i += 64)
            staged[i] = queries[query_start(i / (2 * CHUNKS)) + i % (2 * CHUNKS)];
        barrier();
    }

    uint kv_head = head_of(0) / (query_heads / kv_heads);
    float top = LOWEST, total = 0.0;
    UNROLL for (uint i = 0; i < 2 * OWN_SLOTS; i++) sums[i] = vec4(0);
    LOOP for (uint index = first_page; index < end_page; index++) {
        uint page_start = (page_of(table, index) * kv_heads + kv_head) * PAGE_TOKENS * CHUNKS;
        score(page_start, index * PAGE_TOKENS);
        barrier();
        weigh(top, total);
        barrier();
        mix_values(page_start, min(last_position + 1 - index * PAGE_TOKENS, PAGE_TOKENS));
        barrier();
    }
    write_part(top, total);
}

void main() {
    uint thread = gl_LocalInvocationID.x;
    own_chunk = thread % CHUNKS;
    own_first_slot = thread / CHUNKS % SLOT_GROUPS * OWN_SLOTS;
    own_key_group = thread / (CHUNKS * SLOT_GROUPS);

    uint start_row = (first_row_group + gl_WorkGroupID.z) * ROWS, end_row = min(start_row + ROWS, row_count);
    LOOP for (first_row = start_row; first_row < end_row; first_row = last_row + 1) {
        last_row = first_row;
        if (ROWS > 1) {
            while (last_row + 1 < end_row && table_of(last_row + 1) == table_of(first_row)) last_row++;
        }
        attend_run();
    }
}
