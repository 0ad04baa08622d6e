/* Fuses a delta layer: into one launch in a short step, and into three in a long one. */
#include "cuda/recurrent/delta_rule.cuh"

namespace {

constexpr int GATE_WARPS = 4; /* in a block */
constexpr int GATE_THREADS = GATE_WARPS * WARP;

/* Each warp takes one head of a few rows. */
__global__ __launch_bounds__(GATE_THREADS,
                             1) void gate_heads(const __grid_constant__ GatedNorm gated_norm,
                                                int rows) {
    const int head = block_id() * GATE_WARPS + warp_id();
    if (head * gated_norm.norm.width < gated_norm.out.width)
        gated_norm.apply(head, (int)blockIdx.y * gated_norm.rows_per_warp(), rows);
}

/* Takes the norm of each head and the gate, if these follow the rule. */
std::optional<GatedNorm> absorb_gated_norm(const Call &rule) {
    const std::optional<Call> norm = rule.next(LB_RMS_NORM);
    std::optional<Call> gate = norm ? norm->next(LB_MUL_ACT) : std::nullopt;
    if (!gate) return {};
    GatedNorm fused = {norm_of(norm->op), rule.out[0], gate->in[0], gate->out[0], {}};
    const bool is_chain = norm->in[0].data == fused.in.data && norm->out[0].data == fused.out.data;
    const bool are_apart = fused.in.data != fused.out.data && fused.gates.data != fused.in.data &&
                           fused.gates.data != fused.out.data;
    const bool is_by_head = fused.norm.width == delta_state_of(rule).value_dim;
    const bool is_silu = gate->op.activation == LB_SILU && fused.gates.width == fused.out.width;
    if (!is_chain || !are_apart || !is_by_head || !is_silu || !GatedNorm::suits(fused.norm))
        return {};
    rule.absorb(*norm);
    rule.absorb(*gate);
    if (fused.norm.width % BLOCK == 0) fused.encoded = block_encodings_ahead(*gate);
    return fused;
}

/* Every block convolves its query and key anew, which costs a long step more than two launches. */
bool launch_whole_layer(const Call &conv) {
    std::optional<Call> rule = conv.next(LB_GATED_DELTA_NET);
    if (!rule || rule->op.in[0] != conv.op.out[0]) return false;
    DeltaRule d = delta_rule_of(*rule);
    d.conv = conv_of(conv);
    d.counters = conv.program.counters;
    const int sequences = conv.step.sequence_count;
    const bool is_short = conv.rows - sequences <= LB_MAX_DRAFTS &&
                          d.state.heads + d.state.key_heads <= CUDA_COUNTERS / sequences;
    const bool is_usual = d.conv.taps() == LAYER_TAPS && conv.op.activation == LB_SILU;
    if (!is_short || !is_usual || is_needed_after(conv.step.plan, rule->op, conv.op.out[0]))
        return false;
    const std::optional<GatedNorm> gated_norm = absorb_gated_norm(*rule);
    if (!gated_norm) return false;
    d.gated_norm = *gated_norm;
    conv.absorb(*rule);
    launch_delta_rule(*rule, d);
    return true;
}

bool launch_rule_and_gate(Call &rule) {
    const std::optional<GatedNorm> gated_norm = absorb_gated_norm(rule);
    if (!gated_norm) return false;
    gated_delta_net(rule);
    const dim3 blocks(ceil_div(delta_state_of(rule).heads, GATE_WARPS),
                      ceil_div(rule.rows, gated_norm->rows_per_warp()));
    rule.launch("gate_heads", gate_heads, {blocks, GATE_THREADS}, *gated_norm, rule.rows);
    return true;
}

} // namespace

bool fuse_delta_layer(Call &c) {
    if (c.op.kind == LB_CONV) return launch_whole_layer(c);
    return c.op.kind == LB_GATED_DELTA_NET && launch_rule_and_gate(c);
}
