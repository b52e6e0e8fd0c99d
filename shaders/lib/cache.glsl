// The cache is [page][head] slabs of 64 tokens. A chunk is eight values: as halves, or as bytes with a half-precision
// scale for every four chunks. A slab of bytes ends with its scales, two to a word.
//
// Keys are [chunk][token], since attention's lanes each take a key. Values are [token][chunk], since they each take a
// chunk. The kernel declares CHUNKS, the chunks in a head, and Q8.

const uint SCALE_WORDS = (CHUNKS + 7) / 8;
const uint SLAB_WORDS = PAGE_TOKENS * (Q8 ? 2 * CHUNKS + SCALE_WORDS : 4 * CHUNKS);

// Where a chunk is, counted in chunks, and where its scale is, counted in words.
uvec2 chunk_place(bool is_key, uint slab, uint token, uint chunk) {
    uint own = is_key ? chunk * PAGE_TOKENS + token : token * CHUNKS + chunk;
    uint scale = is_key ? chunk / 8 * PAGE_TOKENS + token : token * SCALE_WORDS + chunk / 8;
    return uvec2(slab * (SLAB_WORDS / (Q8 ? 2 : 4)) + own, slab * SLAB_WORDS + PAGE_TOKENS * 2 * CHUNKS + scale);
}
