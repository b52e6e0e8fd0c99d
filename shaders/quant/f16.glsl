#define FLOAT_WEIGHTS
#define BITS 16

vec4 load_values(uint place, uint lane, uint word) {
    uvec4 eight = load16(place + word / 2 * 16, lane);
    return unpack_halves(word % 2 == 0 ? eight.xy : eight.zw);
}
