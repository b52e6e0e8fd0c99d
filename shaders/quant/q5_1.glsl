#define BITS 5
#include "lib/scale_and_offset.glsl"
