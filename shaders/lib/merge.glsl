// Joins attention's parts, always in the same order. The kernel declares `parts`, `sinks`, HEAD_VECTORS, and TOGETHER:
// the parts whose loads go out together. One after another, their latency would rival the attention itself.
//
// Parts are [row][part][head]: the weighted values, then (largest score, total weight, unused, unused).

// Values 4 vector to 4 vector + 3 of a row of `heads` heads, which has `count` parts from `first_part` on.
vec4 merged(uint first_part, uint count, uint heads, uint vector, bool with_sink) {
    uint part_vectors = heads * (HEAD_VECTORS + 1);
    uint head = first_part * part_vectors + vector / HEAD_VECTORS * (HEAD_VECTORS + 1);

    vec4 sum = vec4(0);
    float top = LOWEST, total = 0.0;
    if (with_sink) {
        top = sinks[vector / HEAD_VECTORS];
        total = 1.0;
    }
    LOOP for (uint start = 0; start < count; start += TOGETHER) {
        vec4 values[TOGETHER];
        vec2 softmaxes[TOGETHER];
        float largest = top;
        UNROLL for (uint i = 0; i < TOGETHER; i++) {
            uint first = head + min(start + i, count - 1) * part_vectors;
            values[i] = parts[first + vector % HEAD_VECTORS];
            softmaxes[i] = parts[first + HEAD_VECTORS].xy;
        }
        UNROLL for (uint i = 0; i < TOGETHER; i++) largest = max(largest, softmaxes[i].x);
        float shrink = weight_of(top, largest);
        top = largest;
        sum *= shrink;
        total *= shrink;
        UNROLL for (uint i = 0; i < TOGETHER; i++) {
            float weight = start + i < count ? weight_of(softmaxes[i].x, top) : 0.0;
            sum += weight * values[i];
            total += weight * softmaxes[i].y;
        }
    }
    return sum / total;
}
