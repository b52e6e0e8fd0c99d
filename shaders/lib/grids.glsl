// What the grid formats share. A word is four values, and an eight is two words.

uint byte_of(uint word, uint index) { return bitfieldExtract(word, int(8 * index), 8); }

// The eighth sign is not stored: it makes the number of negative values even.
uint with_parity(uint signs) { return signs & 127u | (uint(bitCount(signs & 127u)) & 1u) << 7; }

// Negates the bytes of a word, whose eight has these signs. No magnitude is zero, so nothing carries.
uint with_signs(uint magnitudes, uint signs, uint word) {
    uint negative = bitfieldExtract(signs, int(word % 2 * 4), 4) * 0x204081u & 0x01010101u;
    return (magnitudes ^ ((negative << 8) - negative)) + negative;
}

// IQ1: eight times a level from -1 to 1, less an eighth if `lowered` is 1, and otherwise plus one.
uint shifted(uint levels, uint lowered, uint word) {
    return ((levels >> word % 2 * 4 & 0x03030303u) << 3) + (lowered == 0 ? 0x79797979u : 0x77777777u) ^ 0x80808080u;
}

vec4 nibbles(uint word) { return vec4(uvec4(word, word >> 4, word >> 8, word >> 12) & 15u); }

// A step's 16 bits of 64.
uint quarter(uvec2 words, uint step) { return (step < 2 ? words.x : words.y) >> step % 2 * 16; }
