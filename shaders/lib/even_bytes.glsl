// Bytes 0 and 2 of a word, centred and divided by 128. Under this exponent a byte reads as 1024 plus its value.
f16vec2 even_bytes(uint word) { return fma(unpackFloat2x16(word & 0x00ff00ffu | 0x64006400u), f16vec2(1.0 / 128.0), f16vec2(-9.0)); }
