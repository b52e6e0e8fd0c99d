// The batch: three words for each row, five for each run, then the page tables. A run is the rows of one sequence, or a
// checkpoint: the first of those rows again, for the recurrent state after them.

layout(binding = 0) readonly restrict buffer Step { uint row_count; uint run_count; uint step_words[]; };

uint position_of(uint row) { return step_words[3 * row]; }
uint run_of(uint row) { return step_words[3 * row + 2]; }

const uint FIRST_ROW = 0, END_ROW = 1, RING = 2, STATE_BEFORE = 3, STATE_AFTER = 4;
uint run_word(uint run, uint word) { return step_words[3 * row_count + 5 * run + word]; }
bool is_checkpoint(uint run) { return run_of(run_word(run, FIRST_ROW)) != run; }

// Where page `index` of a row's sequence lies. `ring_pages` is 0 for a layer without a window.
uint page_of(uint row, uint index, uint ring_pages) {
    if (ring_pages != 0) return run_word(run_of(row), RING) * ring_pages + index % ring_pages;
    return step_words[3 * row_count + 5 * run_count + step_words[3 * row + 1] + index];
}

// The first page that a token sees. A layer without a window has one of 2^31.
uint first_page_of(uint position, uint window) { return (position + 1 - min(window, position + 1)) / PAGE_TOKENS; }

// The score of a masked key.
const float LOWEST = -1e30;

// Vulkan's exp need not be accurate for large arguments.
float weight_of(float score, float top) { return score < top - 80.0 ? 0.0 : exp(score - top); }
