// Weights as the major operand of lib/fragments.glsl. A round is SHARES steps: the lanes that feed one row each take a
// whole step of it, so every format unpacks as it does for plain lanes. The kernel declares FRAGMENTS, for each subgroup.

#include "lib/even_bytes.glsl"

// Matmuls in a round, for one fragment of rows and one of tokens.
const uint MATMULS = 32 / PAIRS;

uint fragment_places[FRAGMENTS], fragment_lanes[FRAGMENTS];
// The round in hand, and the next, whose loads are under way.
Step steps[FRAGMENTS * LINES], next_steps[FRAGMENTS * LINES];
Scales next_scales[FRAGMENTS * LINES];

uint step_count() { return spans * SPAN_STEPS; }
uint round_count() { return div_ceil(step_count(), SHARES); }

// Past the row's end a lane repeats the last step, and the kernel gives it activations of zero.
uint step_of(uint round_index) { return min(round_index * SHARES + lane_share(), step_count() - 1); }

void load_round(uint round_index) {
    uint step = step_of(round_index);
    UNROLL for (uint i = 0; i < FRAGMENTS * LINES; i++) {
        uint place = span_place(fragment_places[i / LINES], step), lane = fragment_lanes[i / LINES] + lane_line(i % LINES);
        next_scales[i] = load_scales(place, lane);
        next_steps[i] = load_quants(place, lane, step % SPAN_STEPS);
    }
}

void take_round(uint round_index) {
    UNROLL for (uint i = 0; i < FRAGMENTS * LINES; i++) {
        steps[i] = next_steps[i];
        set_factors(steps[i], next_scales[i], step_of(round_index) % SPAN_STEPS);
    }
}

// Word `pair` of a step's weights as halves, in the order of quantized halves.
uint weight_pair(Step step, uint pair) {
#ifdef FLOAT_WEIGHTS
    return pack_halves_roughly(step_values(step, pair / 2).xzyw)[pair % 2];
#else
    uint group = group_of(pair / 2);
    f16vec2 quants = even_bytes(step_quants(step, pair / 2) >> pair % 2 * 8), scale = f16vec2(128.0 * step.factors.scale[group]);
    return packFloat2x16(HAS_OFFSET ? fma(quants, scale, f16vec2(step.factors.offset[group])) : quants * scale);
#endif
}

Operand weight_operand(uint fragment, uint matmul) {
    Operand operand;
    UNROLL for (uint word = 0; word < LINES * PAIRS; word++)
        operand.words[word] = weight_pair(steps[fragment * LINES + word / PAIRS], matmul * PAIRS + word % PAIRS);
    return operand;
}
