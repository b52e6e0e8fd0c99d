#define BITS 8
#include "lib/one_scale.glsl"
