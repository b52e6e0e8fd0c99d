#define BITS 4
#include "lib/one_scale.glsl"
