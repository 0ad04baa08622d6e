/* Walks a program's ops. */
#include "cpu/program.h"

const cpu_op *implementation(const lb_program *program, const lb_op *op) {
    static const cpu_op *const OPS[LB_OP_COUNT] = {
        [LB_EMBED] = &EMBED_OP,
        [LB_RMS_NORM] = &RMS_NORM_OP,
        [LB_LAYER_NORM] = &LAYER_NORM_OP,
        [LB_MATMUL] = &MATMUL_OP,
        [LB_GLU] = &GLU_OP,
        [LB_ROUTE] = &ROUTE_OP,
        [LB_EXPERTS] = &EXPERTS_OP,
        [LB_HEAD_MATMUL] = &HEAD_MATMUL_OP,
        [LB_TOP_K] = &TOP_K_OP,
        [LB_PAIR_SCORES] = &PAIR_SCORES_OP,
        [LB_SLICE] = &SLICE_OP,
        [LB_CONCAT] = &CONCAT_OP,
        [LB_ADD] = &ADD_OP,
        [LB_BIAS] = &BIAS_OP,
        [LB_SCALE] = &SCALE_OP,
        [LB_MUL_ACT] = &MUL_ACT_OP,
        [LB_SOFTCAP] = &SOFTCAP_OP,
        [LB_CLAMP] = &CLAMP_OP,
        [LB_POSITION_SCALE] = &POSITION_SCALE_OP,
        [LB_ROPE_ANGLES] = &ROPE_ANGLES_OP,
        [LB_ROPE] = &ROPE_OP,
        [LB_STORE_KV] = &STORE_KV_OP,
        [LB_ATTENTION] = &ATTENTION_OP,
        [LB_CONV] = &CONV_OP,
        [LB_DYNAMIC_CONV] = &DYNAMIC_CONV_OP,
        [LB_GATED_DELTA_NET] = &GATED_DELTA_NET_OP,
        [LB_READ_STATE] = &READ_STATE_OP,
        [LB_SELECT] = &SELECT_OP,
        [LB_SAMPLE] = &SAMPLE_OP,
        [LB_INPUT] = &INPUT_OP,
        [LB_OUTPUT] = &OUTPUT_OP,
        [LB_SEND] = &SEND_OP,
        [LB_RECEIVE] = &RECEIVE_OP,
        [LB_RANK_BLOCKS] = &RANK_BLOCKS_OP,
        [LB_SALIENCE] = &SALIENCE_OP,
    };
    static const cpu_op *const REFERENCE_OPS[LB_OP_COUNT] = {
        [LB_MATMUL] = &REFERENCE_MATMUL_OP,       [LB_GLU] = &REFERENCE_GLU_OP,
        [LB_EXPERTS] = &REFERENCE_EXPERTS_OP,     [LB_HEAD_MATMUL] = &REFERENCE_HEAD_MATMUL_OP,
        [LB_ATTENTION] = &REFERENCE_ATTENTION_OP,
    };
    const bool is_reference = cpu_of(program->device)->kernels == &REFERENCE_KERNELS;
    return is_reference && REFERENCE_OPS[op->kind] ? REFERENCE_OPS[op->kind] : OPS[op->kind];
}

op_call call_for(const lb_program *program, const lb_op *op, int all_rows, int outputs) {
    const cpu_device *cpu = cpu_of(program->device);
    const cpu_program *state = program->state;
    op_call call = {
        .op = op,
        .spec = &program->spec,
        .kernels = cpu->kernels,
        .pool = cpu->pool,
        .cache = op->cache == LB_NONE ? NULL : &state->caches[op->cache],
        .rows = is_selected(&program->spec, op) ? outputs : all_rows,
        .shared_scratch = state->shared_scratch,
        .worker_scratch = state->worker_scratch,
        .worker_bytes = state->worker_bytes,
    };
    if (op->state != LB_NONE) call.state = state->states[op->state];
    for (int i = 0; i < LB_OPERANDS; i++) {
        if (op->in[i] != LB_NONE) call.in[i] = state->buffers[op->in[i]];
        if (op->out[i] != LB_NONE) call.out[i] = state->buffers[op->out[i]];
    }
    return call;
}

static op_call call_in_step(const lb_program *program, const lb_op *op, const step_plan *step) {
    op_call call = call_for(program, op, step->row_count, step->output_count);
    call.step = step;
    if (op->kind == LB_SEND || op->kind == LB_RECEIVE)
        call.handed_over = handed_over(program, op, step);
    return call;
}

static float *saved_inputs_of(const lb_program *program, const lb_op *op, int draft_index) {
    const cpu_program *state = program->state;
    return row_of(state->saved_inputs[op - program->spec.ops], draft_index);
}

/* Keeps the inputs that the op had for each draft row, so that a commit can run it again. */
static void save_draft_inputs(const lb_program *program, const op_call *call) {
    for (int row = 0; row < call->rows; row++) {
        const int draft_index = call->step->places[row].draft_index;
        if (draft_index == LB_NONE) continue;
        float *saved = saved_inputs_of(program, call->op, draft_index);
        for (int i = 0; i < LB_OPERANDS && call->in[i].data; i++) {
            memcpy(saved, row_of(call->in[i], row), (size_t)call->in[i].width * sizeof(float));
            saved += call->in[i].width;
        }
    }
}

static void restore_draft_inputs(const lb_program *program, const op_call *call,
                                 const int *draft_indices) {
    for (int row = 0; row < call->rows; row++) {
        const float *saved = saved_inputs_of(program, call->op, draft_indices[row]);
        for (int i = 0; i < LB_OPERANDS && call->in[i].data; i++) {
            memcpy(row_of(call->in[i], row), saved, (size_t)call->in[i].width * sizeof(float));
            saved += call->in[i].width;
        }
    }
}

bool cpu_run(lb_program *program, const step_plan *step) {
    for (const lb_op *op = step->first_op; op < step->end_op; op++) {
        op_call call = call_in_step(program, op, step);
        if (call.rows) implementation(program, op)->run(&call);
        if (writes_cache(op)) save_draft_inputs(program, &call);
    }
    return true;
}

bool cpu_resample(lb_program *program, const step_plan *step, int output) {
    step_plan one_output = *step;
    one_output.outputs += output;
    one_output.output_count = 1;
    op_call call = call_in_step(program, step->end_op - 1, &one_output);
    call.in[0].data = row_of(call.in[0], output);
    SAMPLE_OP.run(&call);
    return true;
}

bool cpu_commit(lb_program *program, const step_plan *step, const int *draft_indices) {
    for (const lb_op *op = step->first_op; op < step->end_op; op++) {
        if (!writes_cache(op)) continue;
        op_call call = call_in_step(program, op, step);
        restore_draft_inputs(program, &call, draft_indices);
        implementation(program, op)->run(&call);
    }
    return true;
}

bool cpu_download(const lb_program *program, int index, int rows, float *out) {
    const cpu_program *state = program->state;
    const cpu_buffer buffer = state->buffers[index];
    const size_t width = (size_t)buffer.width;
    for (int row = 0; row < rows; row++)
        memcpy(out + (size_t)row * width, row_of(buffer, row), width * sizeof(float));
    return true;
}
