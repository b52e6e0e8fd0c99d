const uint SILU = 0, GELU = 1, CLAMPED = 2;

vec4 sigmoid(vec4 values) { return 1.0 / (1.0 + exp(-max(values, -80.0))); }

vec4 activated(uint kind, vec4 gate, vec4 up) {
    if (kind == GELU) return gate * sigmoid(1.595769 * gate * (1.0 + 0.044715 * gate * gate)) * up;
    if (kind == SILU) return gate * sigmoid(gate) * up;
    gate = min(gate, 7.0);
    return gate * sigmoid(1.702 * gate) * (clamp(up, -7.0, 7.0) + 1.0);
}
