#define BITS 4
#include "lib/scale_and_offset.glsl"
