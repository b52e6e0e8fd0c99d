// The KV cache is [page][head] slabs of 64 tokens. A chunk is eight values: as halves, or as bytes with a
// half-precision scale for every four chunks. A slab of bytes ends with its scales, two to a word.
//
// Keys are [chunk][token], since attention's lanes each take a key. Values are [token][chunk], since they each take a
// chunk. The kernel declares CHUNKS, the chunks in a head, and Q8.

const uint SCALE_WORDS = (CHUNKS + 7) / 8;
const uint SLAB_WORDS = PAGE_TOKENS * (Q8 ? 2 * CHUNKS + SCALE_WORDS : 4 * CHUNKS);

// Where a chunk is, counted in chunks, and where its scale is, counted in words.
uvec2 chunk_place(bool is_key, uint slab, uint token, uint chunk) {
    uint chunk_index = is_key ? chunk * PAGE_TOKENS + token : token * CHUNKS + chunk;
    uint scale = is_key ? chunk / 8 * PAGE_TOKENS + token : token * SCALE_WORDS + chunk / 8;
    return uvec2(slab * (SLAB_WORDS / (Q8 ? 2 : 4)) + chunk_index, slab * SLAB_WORDS + PAGE_TOKENS * 2 * CHUNKS + scale);
}

#ifndef CACHE_ACCESS
#define CACHE_ACCESS readonly
#endif
layout(binding = 2) CACHE_ACCESS buffer Keys16 { uvec4 keys16[]; };
layout(binding = 2) CACHE_ACCESS buffer Keys8 { uvec2 keys8[]; };
layout(binding = 2) CACHE_ACCESS buffer Keys4 { uint keys4[]; };
layout(binding = 3) CACHE_ACCESS buffer Values16 { uvec4 values16[]; };
layout(binding = 3) CACHE_ACCESS buffer Values8 { uvec2 values8[]; };
layout(binding = 3) CACHE_ACCESS buffer Values4 { uint values4[]; };

// A chunk as it is stored: four words of halves, or two of bytes and then their scale.
uvec4 load_key(uint slab, uint token, uint chunk) {
    uvec2 place = chunk_place(true, slab, token, chunk);
    if (Q8) return uvec4(keys8[place.x], keys4[place.y] >> chunk / 4 % 2 * 16, 0);
    return keys16[place.x];
}

uvec4 load_value(uint slab, uint token, uint chunk) {
    uvec2 place = chunk_place(false, slab, token, chunk);
    if (Q8) return uvec4(values8[place.x], values4[place.y] >> chunk / 4 % 2 * 16, 0);
    return values16[place.x];
}

mat2x4 widen(uvec4 words) {
    if (Q8) return mat2x4(signed_bytes(words.x), signed_bytes(words.y)) * unpackHalf2x16(words.z).x;
    return mat2x4(unpack_halves(words.xy), unpack_halves(words.zw));
}
