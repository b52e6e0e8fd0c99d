#define BITS 5
#include "lib/one_scale.glsl"
