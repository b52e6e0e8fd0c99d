// The step: a position and a page table's start for each row, then the page tables.

layout(binding = 0) readonly restrict buffer Step { uint row_count; uint step_words[]; };

uint position_of(uint row) { return step_words[2 * row]; }
uint table_of(uint row) { return step_words[2 * row + 1]; }
uint page_of(uint table, uint index) { return step_words[2 * row_count + table + index]; }

// Attention shares a row's pages out among at most `most_parts` workgroups. This is how many each takes.
uint pages_per_part(uint position, uint most_parts) { return div_ceil(position / PAGE_TOKENS + 1, most_parts); }

// The score of a masked key.
const float LOWEST = -1e30;

// Vulkan's exp need not be accurate for large arguments.
float weight_of(float score, float top) { return score < top - 80.0 ? 0.0 : exp(score - top); }
