// Quantized activations are [step][token], so a tile of tokens is contiguous. An entry is two blocks of 32 values, and
// then two vectors: (each block's scale, each block's squares before any norm weights) and (each block's sum, the sum
// of each block's first half).

// A form is the number of values in a word.
const uint FLOATS = 1;
// One scale for the whole token brings its largest value to HALVES_PEAK, and is in neither values nor sums.
// Each four values are in the order x, z, y, w, in which a mask takes bytes out of a word.
const uint HALVES = 2;
const uint BYTES = 4;

// Sixteen such values, times weights of at most 1, stay within fp16.
const float HALVES_PEAK = 2048.0;

uint value_vectors(uint form) { return 16 / form; }
uint entry_vectors(uint form) { return value_vectors(form) + 2; }
