/* The ops that score a row's context by its keys alone: blocks for sparse attention, and positions
 * for prompt compression. */
#include "cuda/call.cuh"

namespace {

constexpr int THREADS = 256;

struct Ranking {
    KvCache cache;
    step_plan plan;
    Rows queries, out;
    Rows scores; /* for each row and query head */
    float scalar;

    DEVICE int heads() const { return queries.width / cache.head_dim; }
    DEVICE int kv_head(int head) const { return head / (heads() / cache.n_kv_heads); }
    DEVICE int cell(int sequence, int position) const {
        return cell_of(paged_location(&cache.paging, plan.sequences + sequence, position));
    }

    /* Copies a query to shared memory, after the room for a reduction. */
    DEVICE const float *stage_query(int row, int head) const {
        float *query = shared<float>() + WARP;
        for (int d = thread_id(); d < cache.padded_dim; d += thread_count())
            query[d] = d < cache.head_dim ? queries[row][head * cache.head_dim + d] : 0;
        __syncthreads();
        return query;
    }
};

/* Each thread block takes one query head of one output row. */
__global__ void softmax_over_keys(const __grid_constant__ Ranking r) {
    const int row = r.plan.outputs[block_id()];
    const int head = (int)blockIdx.y;
    const int count = r.plan.places[row].paged;
    const float *query = r.stage_query(block_id(), head);
    float *x = r.scores[block_id() * r.heads() + head];
    float row_max = -INFINITY;
    float total = 0;
    for (int at = thread_id(); at < count; at += THREADS) {
        const int cell = r.cell(r.plan.rows[row].sequence, at);
        float dot = 0;
        UNROLL_4
        for (int d = 0; d < r.cache.padded_dim; d += 8) {
            const uint4 v =
                ((const uint4 *)r.cache.codes(r.cache.keys, cell, r.kv_head(head)))[d / 8];
            const uint32_t key[] = {v.x, v.y, v.z, v.w};
            UNROLL
            for (int i = 0; i < 8; i++)
                dot = fmaf(query[d + i], low_half(key[i / 2] >> i % 2 * 16), dot);
        }
        x[at] = dot * r.scalar;
        row_max = fmaxf(row_max, x[at]);
    }
    row_max = block_reduce(row_max, Max(), shared<float>());
    for (int at = thread_id(); at < count; at += THREADS) {
        x[at] = expf(x[at] - row_max);
        total += x[at];
    }
    total = block_reduce(total, Sum(), shared<float>());
    for (int at = thread_id(); at < count; at += THREADS) x[at] /= total;
}

/* Each thread block takes one block of positions and one KV head. The means lie as
 * [head][dimension][block]. */
__global__ void mean_keys(const __grid_constant__ Ranking r, Rows means, const Scan *scans,
                          int sequence) {
    const int head = (int)blockIdx.y;
    const int d = thread_id();
    if (block_id() >= competing_blocks(scans[sequence].last_position) || d >= r.cache.head_dim)
        return;
    float sum = 0;
    UNROLL_4
    for (int i = 0; i < LB_BLOCK_TOKENS; i++) {
        const int cell = r.cell(sequence, block_id() * LB_BLOCK_TOKENS + i);
        sum += low_half(((const half *)r.cache.codes(r.cache.keys, cell, head))[d]);
    }
    means[head * r.cache.head_dim + d][block_id()] = sum / LB_BLOCK_TOKENS;
}

/* Each thread block takes one query head of one row. */
__global__ void mask_blocks(const __grid_constant__ Ranking r, Rows means, int sequence) {
    const lb_row &row = r.plan.rows[block_id()];
    if (row.sequence != sequence) return;
    const int head = (int)blockIdx.y;
    const int size = r.cache.head_dim;
    const float *query = r.stage_query(block_id(), head);
    float *out = r.out[block_id()] + head * means.width;
    float best = -INFINITY;
    for (int block = thread_id(); block < competing_blocks(row.position); block += thread_count()) {
        float dot = 0;
        UNROLL_4
        for (int d = 0; d < size; d++)
            dot = fmaf(query[d], means[r.kv_head(head) * size + d][block], dot);
        out[block] = dot;
        best = fmaxf(best, dot);
    }
    const float threshold = block_reduce(best, Max(), shared<float>()) - r.scalar;
    const int end = end_of_far_blocks(r.plan.sequences + sequence, row.position);
    for (int block = thread_id(); block < means.width; block += thread_count()) {
        const bool competes = block >= LB_FIRST_BLOCKS && block < end;
        const bool is_seen =
            competes ? out[block] >= threshold : block <= row.position / LB_BLOCK_TOKENS;
        out[block] = is_seen ? 1 : 0;
    }
}

size_t query_bytes(const KvCache &cache) { return (WARP + cache.padded_dim) * sizeof(float); }

} // namespace

void salience(Call &ctx) {
    const int heads = ctx.in[0].width / ctx.cache().head_dim;
    const Rows out = ctx.out[0];
    const Rows scores = ctx.take_rows((size_t)ctx.rows * heads, out.width);
    const step_plan s = ctx.step.plan;
    ctx.launch("softmax_over_keys", softmax_over_keys,
               {dim3(ctx.rows, heads), THREADS, query_bytes(ctx.cache())},
               Ranking{ctx.cache(), s, ctx.in[0], out, scores, ctx.op.scalar});
    const bool accumulate = ctx.op.flags & LB_ACCUMULATE;
    ctx.each_value(out.width, [=] __device__(int output, int at) {
        float largest = accumulate ? out[output][at] : 0;
        for (int head = 0; head < heads && at < s.places[s.outputs[output]].paged; head++)
            largest = Max()(largest, scores[output * heads + head][at]);
        out[output][at] = largest;
    });
}

void rank_blocks(Call &ctx) {
    const KvCache &cache = ctx.cache();
    const int heads = ctx.in[0].width / cache.head_dim;
    const int blocks = ctx.out[0].width / heads;
    const Ranking r = {cache, ctx.step.plan, ctx.in[0], ctx.out[0], {}, ctx.op.scalar};
    const Rows means = ctx.take_rows((size_t)cache.n_kv_heads * cache.head_dim, blocks);
    const int threads = imin(THREADS, ceil_div(blocks, WARP) * WARP);
    for (int sequence = 0; sequence < ctx.step.sequence_count; sequence++) {
        ctx.launch("mean_keys", mean_keys,
                   {dim3(blocks, cache.n_kv_heads), threads_for_head(cache)}, r, means,
                   ctx.step.scans, sequence);
        ctx.launch("mask_blocks", mask_blocks, {dim3(ctx.rows, heads), threads, query_bytes(cache)},
                   r, means, sequence);
    }
}
