#define BITS 4
#include "lib/six_bit_scales.glsl"
