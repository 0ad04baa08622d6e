/* The interface between a program on the CPU and the ops that it calls. */
#pragma once

#include "cpu/cache.h"
#include "cpu/kernels.h"
#include "cpu/pool.h"

typedef struct {
    float *data;
    size_t stride; /* floats from one row to the next, in whole panels */
    int width;
} cpu_buffer;

/* An op needs these bytes of scratch memory while it runs. */
typedef struct {
    size_t shared, per_worker;
} scratch_size;

/* A call is one op's view of a step. */
typedef struct {
    const lb_op *op;
    const lb_program_spec *spec;
    const step_plan *step; /* NULL while scratch memory is planned */
    const kernel_set *kernels;
    pool *pool;
    cpu_buffer in[LB_OPERANDS], out[LB_OPERANDS];
    const kv_cache *cache;
    cpu_buffer state;   /* a row for each state slot */
    float *handed_over; /* the rows of an LB_SEND or an LB_RECEIVE */
    int rows;           /* all the step's, or its outputs */
    char *shared_scratch, *worker_scratch;
    size_t worker_bytes;
} op_call;

typedef struct {
    void (*run)(op_call *);
    scratch_size (*scratch)(const op_call *); /* NULL if it needs none */
} cpu_op;

extern const cpu_op EMBED_OP, RMS_NORM_OP, LAYER_NORM_OP, MATMUL_OP, GLU_OP, ROUTE_OP, EXPERTS_OP,
    HEAD_MATMUL_OP, TOP_K_OP, PAIR_SCORES_OP, SLICE_OP, CONCAT_OP, ADD_OP, BIAS_OP, SCALE_OP,
    MUL_ACT_OP, SOFTCAP_OP, CLAMP_OP, POSITION_SCALE_OP, ROPE_ANGLES_OP, ROPE_OP, STORE_KV_OP,
    ATTENTION_OP, RANK_BLOCKS_OP, SALIENCE_OP, CONV_OP, DYNAMIC_CONV_OP, GATED_DELTA_NET_OP,
    READ_STATE_OP, SELECT_OP, SAMPLE_OP, INPUT_OP, OUTPUT_OP, SEND_OP, RECEIVE_OP;
extern const cpu_op REFERENCE_MATMUL_OP, REFERENCE_GLU_OP, REFERENCE_EXPERTS_OP,
    REFERENCE_HEAD_MATMUL_OP, REFERENCE_ATTENTION_OP;

static inline float *row_of(cpu_buffer buffer, int row) {
    return buffer.data + (size_t)row * buffer.stride;
}

static inline float *state_of(const op_call *call, int row) {
    return row_of(call->state, sequence_of(call->step, row)->slot);
}

/* Says whether attention's mask keeps a position from one query head of a row. */
static inline bool is_masked(const op_call *call, int row, int head, int position) {
    const cpu_buffer mask = call->in[1];
    if (!mask.data) return false;
    const int block = position / LB_BLOCK_TOKENS;
    const int own_block = call->step->rows[row].position / LB_BLOCK_TOKENS;
    const int blocks = ceil_div(call->spec->context, LB_BLOCK_TOKENS);
    return block < own_block && row_of(mask, row)[head * blocks + block] == 0;
}

static inline float sink_of(const op_call *call, int head) {
    return ((const float *)call->op->weights[0]->data)[head];
}

static inline void *scratch_of(const op_call *call, int worker) {
    return call->worker_scratch + (size_t)worker * call->worker_bytes;
}

enum { MIN_PARALLEL_ROWS = 8 }; /* fewer cheap rows are done sooner than they are handed out */

/* Runs `fn` over the call's rows, each of which is little work. */
static inline void for_light_rows(const op_call *call, range_fn *fn, void *context) {
    if (call->rows < MIN_PARALLEL_ROWS) fn(context, 0, call->rows, 0);
    else pool_for(call->pool, call->rows, fn, context);
}
