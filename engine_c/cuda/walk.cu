/* Walks the ops of a step, and launches each by itself or fused with those that follow. */
#include "cuda/call.cuh"
#include "cuda/tuning.cuh"

namespace {

/* The first that fits takes the op. */
Fusion *const FUSIONS[] = {fuse_delta_layer, fuse_head_inputs, fuse_norm_into_matmul, fuse_routing};

Op *implementation(lb_op_kind kind) {
    switch (kind) {
    case LB_EMBED: return embed;
    case LB_RMS_NORM: return rms_norm;
    case LB_LAYER_NORM: return layer_norm;
    case LB_MATMUL: return matmul;
    case LB_GLU: return glu;
    case LB_ROUTE: return route;
    case LB_EXPERTS: return experts;
    case LB_HEAD_MATMUL: return head_matmul;
    case LB_TOP_K: return top_k;
    case LB_PAIR_SCORES: return pair_scores;
    case LB_SLICE: return slice;
    case LB_CONCAT: return concat;
    case LB_ADD: return add;
    case LB_BIAS: return bias;
    case LB_SCALE: return scale;
    case LB_MUL_ACT: return mul_act;
    case LB_SOFTCAP: return softcap;
    case LB_CLAMP: return clamp;
    case LB_POSITION_SCALE: return position_scale;
    case LB_ROPE_ANGLES: return rope_angles;
    case LB_ROPE: return rope;
    case LB_STORE_KV: return store_kv;
    case LB_ATTENTION: return attention;
    case LB_RANK_BLOCKS: return rank_blocks;
    case LB_SALIENCE: return salience;
    case LB_CONV: return conv;
    case LB_DYNAMIC_CONV: return dynamic_conv;
    case LB_GATED_DELTA_NET: return gated_delta_net;
    case LB_READ_STATE: return read_state;
    case LB_SELECT: return select_outputs;
    case LB_SAMPLE: return sample;
    case LB_INPUT: return read_input;
    case LB_OUTPUT: return leave_in_buffer;
    case LB_SEND: return send_rows;
    case LB_RECEIVE: return receive_rows;
    case LB_OP_COUNT: break;
    }
    return nullptr;
}

} // namespace

Call::Call(Program &of_program, const lb_op &own_op, const Step &in_step, Progress &so_far)
    : program(of_program), op(own_op), step(in_step), progress(so_far),
      rows(is_selected(&program.spec, &op) ? step.plan.output_count : step.plan.row_count) {
    for (int i = 0; i < LB_OPERANDS; i++) {
        if (op.in[i] != LB_NONE) in[i] = program.buffers[op.in[i]];
        if (op.out[i] != LB_NONE) out[i] = program.buffers[op.out[i]];
        if (op.weights[i] && !op.weights[i]->data && !progress.is_dry_run)
            throw Refusal("the weights are not loaded");
    }
}

/* A dry run fuses nothing, so that each op's own limits and scratch memory are checked. */
bool Call::may_fuse() const {
    return !progress.is_dry_run && program.gpu.chosen[LB_KNOB_FUSION] != FUSE_NONE;
}

std::optional<Call> Call::next() const {
    const lb_op *later = &op + 1;
    while (progress.absorbed.count(later)) later++;
    if (!may_fuse() || later == step.plan.end_op) return {};
    if (is_selected(&program.spec, later) != is_selected(&program.spec, &op)) return {};
    return Call(program, *later, step, progress);
}

void launch_alone(Call &call) { implementation((lb_op_kind)call.op.kind)(call); }

void launch_ops(Program &program, const Step &step, Progress progress) {
    if (step.draft_indices) {
        commit_caches(program, step, progress);
        commit_states(program, step, progress);
        return;
    }
    for (const lb_op *op = step.plan.first_op; op < step.plan.end_op; op++) {
        Call call(program, *op, step, progress);
        if (!call.rows || progress.absorbed.count(op)) continue;
        const auto takes_op = [&](Fusion *fusion) { return call.may_fuse() && fusion(call); };
        if (std::none_of(std::begin(FUSIONS), std::end(FUSIONS), takes_op)) launch_alone(call);
    }
}
