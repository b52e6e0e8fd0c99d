#extension GL_EXT_control_flow_attributes : require

#define UNROLL [[unroll]]
#define LOOP [[dont_unroll]]

const uint TILE_ROWS = 64;
const uint PAGE_TOKENS = 64;

uint div_ceil(uint count, uint size) { return (count + size - 1) / size; }
