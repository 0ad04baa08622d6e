/* Walks a program's ops. */
#include "cpu/program.h"

const cpu_op *implementation(const lb_program *program, const lb_op *op) {
    static const cpu_op *const OPS[LB_OP_COUNT] = {
        [LB_EMBED] = &EMBED_OP,
        [LB_RMS_NORM] = &RMS_NORM_OP,
        [LB_MATMUL] = &MATMUL_OP,
        [LB_GLU] = &GATED_OP,
        [LB_ROUTE] = &ROUTE_OP,
        [LB_EXPERTS] = &EXPERTS_OP,
        [LB_ADD] = &ADD_OP,
        [LB_BIAS] = &BIAS_OP,
        [LB_SCALE] = &SCALE_OP,
        [LB_MUL_ACT] = &GATE_OP,
        [LB_SOFTCAP] = &SOFTCAP_OP,
        [LB_ROPE_ANGLES] = &ANGLES_OP,
        [LB_ROPE] = &ROPE_OP,
        [LB_STORE_KV] = &STORE_KV_OP,
        [LB_ATTENTION] = &ATTENTION_OP,
        [LB_CONV] = &CONV_OP,
        [LB_GATED_DELTA_NET] = &DELTA_OP,
        [LB_READ_STATE] = &RECALL_OP,
        [LB_SELECT] = &SELECT_OP,
        [LB_SAMPLE] = &SAMPLE_OP,
        [LB_RANK_BLOCKS] = &RANK_BLOCKS_OP,
        [LB_SALIENCE] = &SALIENCE_OP,
    };
    static const cpu_op *const REFERENCE_OPS[LB_OP_COUNT] = {
        [LB_MATMUL] = &REFERENCE_MATMUL_OP,
        [LB_GLU] = &REFERENCE_GATED_OP,
        [LB_EXPERTS] = &REFERENCE_EXPERTS_OP,
        [LB_ATTENTION] = &REFERENCE_ATTENTION_OP,
    };
    const bool is_reference = cpu_of(program->device)->kernels == &REFERENCE_KERNELS;
    return is_reference && REFERENCE_OPS[op->kind] ? REFERENCE_OPS[op->kind] : OPS[op->kind];
}

op_call call_for(const lb_program *program, const lb_op *op, int all_rows, int outputs) {
    const cpu_device *cpu = cpu_of(program->device);
    const cpu_program *state = program->state;
    const int leading = op->out[0] != LB_NONE ? op->out[0] : op->in[0];
    op_call call = {
        .op = op,
        .spec = &program->spec,
        .kernels = cpu->kernels,
        .pool = cpu->pool,
        .cache = op->cache == LB_NONE ? NULL : &state->caches[op->cache],
        .rows = program->spec.buffers[leading].selected ? outputs : all_rows,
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

static op_call call_in(const lb_program *program, const lb_op *op, const step_plan *s) {
    op_call call = call_for(program, op, s->row_count, s->output_count);
    call.step = s;
    return call;
}

/* Copies a row's inputs to the op's log, or back. */
static void log_row(const lb_program *program, const op_call *c, int row, int draft_slot,
                    bool back) {
    const cpu_program *state = program->state;
    float *logged = row_of(state->logs[c->op - program->spec.ops], draft_slot);
    for (int i = 0; i < LB_OPERANDS && c->in[i].data; logged += c->in[i++].width) {
        float *live = row_of(c->in[i], row);
        memcpy(back ? live : logged, back ? logged : live, (size_t)c->in[i].width * sizeof(float));
    }
}

bool cpu_run(lb_program *program, const step_plan *s) {
    for (const lb_op *op = s->first_op; op < s->end_op; op++) {
        op_call call = call_in(program, op, s);
        if (call.rows) implementation(program, op)->run(&call);
        for (int row = 0; writes_memory(op) && row < call.rows; row++)
            if (s->places[row].draft_slot != LB_NONE)
                log_row(program, &call, row, s->places[row].draft_slot, false);
    }
    return true;
}

bool cpu_repick(lb_program *program, const step_plan *s, int output) {
    step_plan alone = *s;
    alone.outputs += output;
    alone.output_count = 1;
    op_call call = call_in(program, s->end_op - 1, &alone);
    call.in[0].data = row_of(call.in[0], output);
    SAMPLE_OP.run(&call);
    return true;
}

bool cpu_commit(lb_program *program, const step_plan *s, const int *draft_slots) {
    for (const lb_op *op = s->first_op; op < s->end_op; op++) {
        if (!writes_memory(op)) continue;
        op_call call = call_in(program, op, s);
        for (int row = 0; row < call.rows; row++)
            log_row(program, &call, row, draft_slots[row], true);
        implementation(program, op)->run(&call);
    }
    return true;
}

bool cpu_download(const lb_program *program, int index, int rows, float *out) {
    const cpu_buffer buffer = ((const cpu_program *)program->state)->buffers[index];
    for (int row = 0; row < rows; row++, out += buffer.width)
        memcpy(out, row_of(buffer, row), (size_t)buffer.width * sizeof(float));
    return true;
}
