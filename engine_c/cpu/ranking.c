/* The ops that score a row's context by its keys alone: blocks for sparse attention, and positions
 * for prompt compression. */
#include "core/blocks.h"
#include "cpu/ops.h"
#include "cpu/panels.h"

static int gqa_ratio(const op_call *ctx) {
    return ctx->in[0].width / (ctx->cache->n_kv_heads * ctx->cache->head_dim);
}

/* Multiplies a row's queries that share a KV head by one panel of keys, which are F16 or F32. */
static void score_panel(const op_call *ctx, int row, int kv_head, int type, const void *keys,
                        float *out, size_t stride) {
    const int head_dim = ctx->cache->head_dim;
    const int ratio = gqa_ratio(ctx);
    const float *queries = row_of(ctx->in[0], row) + kv_head * ratio * head_dim;
    if (ctx->kernels->matmul[type]) {
        prefetch_streams idle = idle_streams(keys);
        ctx->kernels->matmul[type](&(matmul_args){.weights = keys,
                                                  .prefetch = &idle,
                                                  .columns = head_dim,
                                                  .inputs = queries,
                                                  .input_bytes = (size_t)head_dim * sizeof(float),
                                                  .rows = ratio,
                                                  .out = out,
                                                  .out_stride = stride});
        return;
    }
    /* The reference kernel set has no matmul, and its panels hold one key. */
    for (int i = 0; i < ratio; i++) {
        double sum = 0;
        for (int d = 0; d < head_dim; d++) {
            const void *key = (const char *)keys + d * FORMATS[type].bytes;
            sum += (double)queries[i * head_dim + d] * float_weight(FORMATS[type].code, key);
        }
        out[(size_t)i * stride] = (float)sum;
    }
}

/* Returns the panel of keys that starts at `position`. */
static const half *key_panel(const op_call *ctx, int row, int kv_head, int position) {
    const kv_location at =
        paged_location(&ctx->cache->paging, sequence_of(ctx->step, row), position);
    return (const half *)panel_of(ctx->cache, &ctx->cache->keys, at.page, kv_head,
                                  at.offset / ctx->cache->panel);
}

/* Salience ------------------------------------------------------------------------------------- */

static size_t padded_context(const op_call *ctx) {
    return round_up((size_t)ctx->spec->context, MAX_PANEL);
}

static void salience_rows(void *data, int begin, int end, int worker) {
    const op_call *ctx = data;
    const size_t stride = padded_context(ctx);
    float *scores = scratch_of(ctx, worker);
    for (int output = begin; output < end; output++) {
        const int row = ctx->step->outputs[output];
        const int count = ctx->step->places[row].paged;
        float *out = row_of(ctx->out[0], output);
        if (!(ctx->op->flags & LB_ACCUMULATE))
            memset(out, 0, (size_t)ctx->out[0].width * sizeof *out);
        for (int kv_head = 0; kv_head < ctx->cache->n_kv_heads; kv_head++) {
            for (int at = 0; at < count; at += ctx->cache->panel)
                score_panel(ctx, output, kv_head, LB_F16, key_panel(ctx, row, kv_head, at),
                            scores + at, stride);
            for (int i = 0; i < gqa_ratio(ctx); i++) {
                float *x = scores + (size_t)i * stride;
                for (int at = 0; at < count; at++) x[at] *= ctx->op->scalar;
                const float sum =
                    ctx->kernels->exp_sum(x, x, count, ctx->kernels->max(x, count), 1);
                for (int at = 0; at < count; at++)
                    out[at] = out[at] > x[at] / sum ? out[at] : x[at] / sum;
            }
        }
    }
}

static void run_salience(op_call *ctx) { pool_for(ctx->pool, ctx->rows, salience_rows, ctx); }

static scratch_size salience_scratch(const op_call *ctx) {
    return (scratch_size){.per_worker =
                              (size_t)gqa_ratio(ctx) * padded_context(ctx) * sizeof(float)};
}

const cpu_op SALIENCE_OP = {run_salience, salience_scratch};

/* Blocks --------------------------------------------------------------------------------------- */

/* One sequence's rows in the step. */
typedef struct {
    const op_call *ctx;
    int first_row;
} sequence_rows;

static size_t padded_blocks(const op_call *ctx) {
    return round_up((size_t)ceil_div(ctx->spec->context, LB_BLOCK_TOKENS), MAX_PANEL);
}

/* Mean keys lie in panels too, with a block in each lane. */
static float *mean_key(const op_call *ctx, int kv_head, int block) {
    const int lane = block % ctx->cache->panel;
    const size_t first = (size_t)kv_head * padded_blocks(ctx) + (size_t)(block - lane);
    return (float *)ctx->shared_scratch + first * (size_t)ctx->cache->head_dim + lane;
}

static void compute_mean_keys(void *data, int begin, int end, int worker) {
    const sequence_rows *sequence = data;
    const op_call *ctx = sequence->ctx;
    const int panel = ctx->cache->panel;
    const int head_dim = ctx->cache->head_dim;
    float *restrict sums = scratch_of(ctx, worker);
    for (int index = begin; index < end; index++) {
        const int block = index / ctx->cache->n_kv_heads;
        const int kv_head = index % ctx->cache->n_kv_heads;
        memset(sums, 0, (size_t)(head_dim * panel) * sizeof(float));
        for (int at = 0; at < LB_BLOCK_TOKENS; at += panel) {
            const half *keys =
                key_panel(ctx, sequence->first_row, kv_head, block * LB_BLOCK_TOKENS + at);
            for (int i = 0; i < head_dim * panel; i++) sums[i] += from_half(keys[i]);
        }
        float *mean = mean_key(ctx, kv_head, block);
        for (int d = 0; d < head_dim; d++) {
            float sum = 0;
            for (int lane = 0; lane < panel; lane++) sum += sums[d * panel + lane];
            mean[d * panel] = sum / LB_BLOCK_TOKENS;
        }
    }
}

static void mask_row(const op_call *ctx, int row, float *scores) {
    const int position = ctx->step->rows[row].position;
    const int own_block = position / LB_BLOCK_TOKENS;
    const int blocks = ceil_div(ctx->spec->context, LB_BLOCK_TOKENS);
    const int far_end = end_of_far_blocks(sequence_of(ctx->step, row), position);
    const int count = competing_blocks(position);
    const size_t stride = padded_blocks(ctx);
    float *out = row_of(ctx->out[0], row);
    for (int kv_head = 0; kv_head < ctx->cache->n_kv_heads; kv_head++) {
        for (int block = 0; block < count; block += ctx->cache->panel)
            score_panel(ctx, row, kv_head, LB_F32, mean_key(ctx, kv_head, block), scores + block,
                        stride);
        for (int i = 0; i < gqa_ratio(ctx); i++) {
            const float *x = scores + (size_t)i * stride;
            const float threshold = ctx->kernels->max(x, count) - ctx->op->scalar;
            for (int block = 0; block < blocks; block++) out[block] = block <= own_block ? 1 : 0;
            for (int block = LB_FIRST_BLOCKS; block < far_end; block++)
                out[block] = x[block] >= threshold ? 1 : 0;
            out += blocks;
        }
    }
}

static void mask_rows(void *data, int begin, int end, int worker) {
    const sequence_rows *sequence = data;
    for (int i = begin; i < end; i++)
        mask_row(sequence->ctx, sequence->first_row + i, scratch_of(sequence->ctx, worker));
}

static void rank_blocks(op_call *ctx) {
    const lb_row *rows = ctx->step->rows;
    for (int first = 0, end = 0; first < ctx->rows; first = end) {
        int blocks = 0;
        for (; end < ctx->rows && rows[end].sequence == rows[first].sequence; end++)
            blocks = imax(blocks, competing_blocks(rows[end].position));
        sequence_rows sequence = {ctx, first};
        if (blocks)
            pool_for(ctx->pool, blocks * ctx->cache->n_kv_heads, compute_mean_keys, &sequence);
        pool_for(ctx->pool, end - first, mask_rows, &sequence);
    }
}

static scratch_size ranking_scratch(const op_call *ctx) {
    const size_t head_dim = (size_t)ctx->cache->head_dim;
    const size_t blocks = padded_blocks(ctx);
    return (scratch_size){
        .shared = (size_t)ctx->cache->n_kv_heads * blocks * head_dim * sizeof(float),
        .per_worker = ((size_t)gqa_ratio(ctx) * blocks + head_dim * MAX_PANEL) * sizeof(float),
    };
}

const cpu_op RANK_BLOCKS_OP = {rank_blocks, ranking_scratch};
