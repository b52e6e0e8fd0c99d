// What both forms of a delta net's recurrence read and write.

#include "lib/delta_net.glsl"

// [slot][head][four rows][column]
layout(binding = 3) restrict buffer States { vec4 states[]; };
layout(binding = 4) readonly buffer Convolved16 { vec4 convolved[]; };
layout(binding = 4) readonly buffer Convolved4 { float convolved_floats[]; };
layout(binding = 5) writeonly restrict buffer Results { float results[]; };

const uint SIZE = 4 * HEAD_VECTORS;

// Taps move towards the start, so each is read before it is replaced.
void remember_inputs(uint run, uint vector) {
    uint first_tap = run_word(run, STATE_AFTER) * (taps - 1), last_row = run_word(run, END_ROW) - 1;
    for (uint tap = 0; tap < taps - 1; tap++)
        history[(first_tap + tap) * (channels / 4) + vector] = earlier_inputs(last_row, taps - 2 - tap, vector);
}
