// Prepared activations are [step][token][block of the step], so a tile of tokens is contiguous.
// A block is 32 values, as bytes or as floats, and then (scale, sum, first half's sum, second half's sum).

#if INT8
#define BLOCK_VECTORS 3
#else
#define BLOCK_VECTORS 9
#endif
#define STEP_VECTORS (2 * BLOCK_VECTORS)
