/* The ops that rank a row's past by its keys alone: blocks for sparse attention, and positions for
 * prompt compression. */
#include "cpu/ops.h"
#include "cpu/panels.h"

static int group_of(const op_call *c) {
    return c->in[0].width / (c->cache->heads * c->cache->head_dim);
}

/* Multiplies a row's queries that share a KV head by one panel of keys. */
static void match(const op_call *c, int row, int head, int type, const void *keys, float *out,
                  size_t stride) {
    const int size = c->cache->head_dim, group = group_of(c);
    const float *queries = row_of(c->in[0], row) + head * group * size;
    if (c->kernels->multiply[type]) {
        streams idle = idle_streams(keys);
        c->kernels->multiply[type](&(product){.weights = keys,
                                              .ahead = &idle,
                                              .columns = size,
                                              .inputs = queries,
                                              .input_bytes = (size_t)size * sizeof(float),
                                              .rows = group,
                                              .out = out,
                                              .out_stride = stride});
        return;
    }
    for (int i = 0; i < group; i++) { /* the reference, whose panels hold one key */
        double sum = 0;
        for (int d = 0; d < size; d++)
            sum += (double)queries[i * size + d] *
                   (type == LB_F16 ? from_half(((const half *)keys)[d]) : ((const float *)keys)[d]);
        out[(size_t)i * stride] = (float)sum;
    }
}

/* The panel that starts at `position`. */
static const half *keys_at(const op_call *c, int row, int head, int position) {
    const kv_slot slot = paged_slot(&c->cache->paging, sequence_of(c->step, row), position);
    return (const half *)panel_of(c->cache, &c->cache->keys, slot.page, head,
                                  slot.offset / c->cache->panel);
}

/* Salience ------------------------------------------------------------------------------------- */

static size_t padded_context(const op_call *c) {
    return round_up((size_t)c->spec->context, MAX_PANEL);
}

static void find_salience(void *context, int begin, int end, int worker) {
    const op_call *c = context;
    const size_t stride = padded_context(c);
    float *scores = scratch_of(c, worker);
    for (int output = begin; output < end; output++) {
        const int row = c->step->outputs[output], count = c->step->places[row].paged;
        float *out = row_of(c->out[0], output);
        if (!(c->op->flags & LB_ACCUMULATE)) memset(out, 0, (size_t)c->out[0].width * sizeof *out);
        for (int head = 0; head < c->cache->heads; head++) {
            for (int at = 0; at < count; at += c->cache->panel)
                match(c, output, head, LB_F16, keys_at(c, row, head, at), scores + at, stride);
            for (int i = 0; i < group_of(c); i++) {
                float *x = scores + (size_t)i * stride;
                for (int at = 0; at < count; at++) x[at] *= c->op->scalar;
                const float total = c->kernels->exp_sum(x, x, count, c->kernels->max(x, count), 1);
                for (int at = 0; at < count; at++)
                    out[at] = out[at] > x[at] / total ? out[at] : x[at] / total;
            }
        }
    }
}

static void salience(op_call *c) { pool_for(c->pool, c->rows, find_salience, c); }

static scratch_size salience_scratch(const op_call *c) {
    return (scratch_size){0, (size_t)group_of(c) * padded_context(c) * sizeof(float)};
}

const cpu_op SALIENCE_OP = {salience, salience_scratch};

/* Blocks --------------------------------------------------------------------------------------- */

/* The rows of one sequence. */
typedef struct {
    const op_call *call;
    int first_row;
} ranking;

static size_t padded_blocks(const op_call *c) {
    return round_up((size_t)ceil_div(c->spec->context, LB_BLOCK_TOKENS), MAX_PANEL);
}

/* Mean keys lie in panels too, with a block in each lane. */
static float *mean_key(const op_call *c, int head, int block) {
    const int lane = block % c->cache->panel;
    const size_t first = (size_t)head * padded_blocks(c) + (size_t)(block - lane);
    return (float *)c->shared_scratch + first * (size_t)c->cache->head_dim + lane;
}

static void find_means(void *context, int begin, int end, int worker) {
    const ranking *r = context;
    const op_call *c = r->call;
    const int panel = c->cache->panel, size = c->cache->head_dim;
    float *restrict sums = scratch_of(c, worker);
    for (int index = begin; index < end; index++) {
        const int block = index / c->cache->heads, head = index % c->cache->heads;
        memset(sums, 0, (size_t)(size * panel) * sizeof(float));
        for (int at = 0; at < LB_BLOCK_TOKENS; at += panel) {
            const half *keys = keys_at(c, r->first_row, head, block * LB_BLOCK_TOKENS + at);
            for (int i = 0; i < size * panel; i++) sums[i] += from_half(keys[i]);
        }
        float *mean = mean_key(c, head, block);
        for (int d = 0; d < size; d++) {
            float sum = 0;
            for (int lane = 0; lane < panel; lane++) sum += sums[d * panel + lane];
            mean[d * panel] = sum / LB_BLOCK_TOKENS;
        }
    }
}

static void mask_row(const op_call *c, int row, float *scores) {
    const int position = c->step->rows[row].position, own = position / LB_BLOCK_TOKENS;
    const int blocks = ceil_div(c->spec->context, LB_BLOCK_TOKENS);
    const int far_end = end_of_far_blocks(sequence_of(c->step, row), position);
    const int count = competing_blocks(position);
    const size_t stride = padded_blocks(c);
    float *out = row_of(c->out[0], row);
    for (int head = 0; head < c->cache->heads; head++) {
        for (int block = 0; block < count; block += c->cache->panel)
            match(c, row, head, LB_F32, mean_key(c, head, block), scores + block, stride);
        for (int i = 0; i < group_of(c); i++, out += blocks) {
            const float *x = scores + (size_t)i * stride;
            const float least = c->kernels->max(x, count) - c->op->scalar;
            for (int block = 0; block < blocks; block++) out[block] = block <= own;
            for (int block = LB_FIRST_BLOCKS; block < far_end; block++)
                out[block] = x[block] >= least;
        }
    }
}

static void mask_rows(void *context, int begin, int end, int worker) {
    const ranking *r = context;
    for (int i = begin; i < end; i++)
        mask_row(r->call, r->first_row + i, scratch_of(r->call, worker));
}

static void rank_blocks(op_call *c) {
    const lb_row *rows = c->step->rows;
    for (int first = 0, end = 0; first < c->rows; first = end) {
        int blocks = 0;
        for (; end < c->rows && rows[end].sequence == rows[first].sequence; end++)
            blocks = imax(blocks, competing_blocks(rows[end].position));
        ranking r = {c, first};
        if (blocks) pool_for(c->pool, blocks * c->cache->heads, find_means, &r);
        pool_for(c->pool, end - first, mask_rows, &r);
    }
}

static scratch_size ranking_scratch(const op_call *c) {
    const size_t size = (size_t)c->cache->head_dim, blocks = padded_blocks(c);
    return (scratch_size){(size_t)c->cache->heads * blocks * size * sizeof(float),
                          ((size_t)group_of(c) * blocks + size * MAX_PANEL) * sizeof(float)};
}

const cpu_op RANK_BLOCKS_OP = {rank_blocks, ranking_scratch};
