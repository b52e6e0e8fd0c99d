#define BITS 5
#include "lib/six_bit_scales.glsl"
