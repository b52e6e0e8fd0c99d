#define FLOAT_WEIGHTS
#define BITS 32

vec4 load_values(uint place, uint lane, uint word) { return uintBitsToFloat(load16(place + 16 * word, lane)); }
