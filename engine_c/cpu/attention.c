/* Paged attention. A query's context is cut into KV splits at fixed positions. Each split gives a
 * partial result, and these are merged in order, as in flash decoding. Which thread takes a split,
 * which queries go with it and where its pages lie change nothing in that arithmetic. */
#include "cpu/ops.h"
#include "cpu/panels.h"

enum {
    SPLIT_TOKENS = 256,
    /* This many queries share one reading of a split's keys and values. */
    BLOCK_QUERIES = 48,
    /* The padding keeps rows of scores from mapping to the same cache sets. */
    SCORE_STRIDE = SPLIT_TOKENS + CACHE_LINE_BYTES / sizeof(float),
    /* A step of up to this many rows has too few queries, so threads share out the splits. */
    MAX_SPLIT_KV_ROWS = 32,
};

/* A partial result holds the softmax's maximum and sum, and then, in a cache line of their own,
 * the weighted sums of the values. */
enum { ROW_MAX = 0, ROW_SUM = 1, OUTPUT = CACHE_LINE_BYTES / sizeof(float) };

/* Queries of one sequence. A query's number is row * gqa_ratio + its head among those that share
 * a KV head. */
typedef struct {
    int first, count;
    int first_split, splits; /* the splits that any of the queries sees */
} query_block;

typedef struct {
    const op_call *ctx;
    const kv_cache *cache;
    int gqa_ratio;       /* query heads for each KV head */
    int max_splits;      /* of any block */
    size_t partial_size; /* in floats */
    query_block *blocks;
    float *split_partials; /* [KV head][split][query], or NULL unless threads share out splits */
} attention;

typedef struct {
    float scores[BLOCK_QUERIES][SCORE_STRIDE];
    /* A row holds scores by offset in the draft page, and later softmax weights by depth. */
    float drafts[BLOCK_QUERIES][LB_PAGE_TOKENS];
    float dequantized[MAX_HEAD_DIM * MAX_PANEL]; /* one panel of a quantised cache */
    int transposed_page; /* the page of a latent cache that the task's `values` hold, or LB_NONE */
    _Alignas(CACHE_LINE_BYTES) float arrays[]; /* a task's queries, partials, merged and values */
} workspace;

/* One query block's work on one KV head. Each array has a partial result's room for each query. */
typedef struct {
    const attention *attn;
    query_block block;
    int kv_head;
    workspace *space;
    float *queries, *partials, *merged;
    half *values; /* one page of a latent cache, as panels of F16 values */
} task;

static int row_of_query(const task *t, int query) {
    return (t->block.first + query) / t->attn->gqa_ratio;
}

static int head_of_query(const task *t, int query) {
    return t->kv_head * t->attn->gqa_ratio + (t->block.first + query) % t->attn->gqa_ratio;
}

static float *head_in(const task *t, cpu_buffer buffer, int head_dim, int query) {
    return row_of(buffer, row_of_query(t, query)) + head_of_query(t, query) * head_dim;
}

static float *partial_at(const attention *attn, float *partials, int query) {
    return partials + (size_t)query * attn->partial_size;
}

static task task_for(const attention *attn, int index, int worker) {
    workspace *space = scratch_of(attn->ctx, worker);
    const int kv_heads = attn->cache->n_kv_heads;
    return (task){
        .attn = attn,
        .block = attn->blocks[index / kv_heads],
        .kv_head = index % kv_heads,
        .space = space,
        .queries = space->arrays,
        .partials = partial_at(attn, space->arrays, BLOCK_QUERIES),
        .merged = partial_at(attn, space->arrays, 2 * BLOCK_QUERIES),
        .values = (half *)partial_at(attn, space->arrays, 3 * BLOCK_QUERIES),
    };
}

/* Copies the task's queries, scaled, and rotated as the keys were. */
static void gather_queries(const task *t) {
    const op_call *ctx = t->attn->ctx;
    for (int i = 0; i < t->block.count; i++) {
        const float *from = head_in(t, ctx->in[0], ctx->cache->head_dim, i);
        float *to = partial_at(t->attn, t->queries, i);
        const float scale = ctx->op->scalar;
        for (int d = 0; d < ctx->cache->head_dim; d++) to[d] = from[d] * scale;
        rotate_for(ctx->cache->keys.type, to, ctx->cache->head_dim);
    }
}

/* Decodes `count` columns of one quantised panel, from `first` on, into the workspace. */
static void dequantize_panel(const task *t, const kv_layout *layout, int page, int panel, int first,
                             int count) {
    const kv_cache *cache = t->attn->cache;
    const bool is_values = layout == &cache->values;
    const int first_lane = panel * cache->panel;
    const int first_scale = is_values ? first_lane / BLOCK * LB_PAGE_TOKENS : first_lane;
    t->attn->ctx->kernels->dequantize_kv[layout->type](&(kv_dequantize_args){
        .codes = (const uint32_t *)panel_of(cache, layout, page, t->kv_head, panel),
        .scales = scales_of(cache, layout, page, t->kv_head) + first_scale,
        .scales_by_column = is_values,
        .first = first,
        .count = count,
        .out = t->space->dequantized,
    });
}

/* Runs `args` on one panel of a page's keys or values, from `first_column` on. */
static void matmul_kv_panel(const task *t, const kv_layout *layout, int page, int panel,
                            int first_column, matmul_args args) {
    const kv_cache *cache = t->attn->cache;
    const kernel_set *kernels = t->attn->ctx->kernels;
    if (!is_quantized_kv(layout->type)) {
        const int type = layout->type == LB_KV_F32 ? LB_F32 : LB_F16;
        const uint8_t *stored = panel_of(cache, layout, page, t->kv_head, panel);
        args.weights = stored + first_column * cache->panel * FORMATS[type].bytes;
        kernels->matmul[type](&args);
        return;
    }
    for (size_t at = 0; at < layout->panel_bytes; at += CACHE_LINE_BYTES) {
        const size_t stream = at / CACHE_LINE_BYTES % (size_t)kernels->streams;
        prefetch_burst(&args.prefetch->at[stream], CACHE_LINE_BYTES);
    }
    dequantize_panel(t, layout, page, panel, first_column, args.columns);
    args.weights = t->space->dequantized;
    prefetch_streams idle = idle_streams(args.weights);
    args.prefetch = &idle;
    kernels->matmul[LB_F32](&args);
}

/* Scores every query against the first `count` keys of a page. */
static void score_page(const task *t, int page, int count, float *out, size_t stride,
                       prefetch_streams *prefetch) {
    const kv_cache *cache = t->attn->cache;
    for (int panel = 0; panel * cache->panel < count; panel++) {
        const matmul_args args = {
            .columns = cache->head_dim,
            .inputs = t->queries,
            .input_bytes = t->attn->partial_size * sizeof(float),
            .rows = t->block.count,
            .out = out + panel * cache->panel,
            .out_stride = stride,
            .prefetch = prefetch,
        };
        matmul_kv_panel(t, &cache->keys, page, panel, 0, args);
    }
}

/* Fills the task's `values` from a page of a latent cache, unless they hold that page already. */
static void transpose_page(const task *t, int page) {
    if (t->space->transposed_page == page) return;
    t->space->transposed_page = page;
    const kv_cache *cache = t->attn->cache;
    const int lanes = cache->panel;
    for (int panel = 0; panel * lanes < LB_PAGE_TOKENS; panel++) {
        const half *keys = (const half *)panel_of(cache, &cache->keys, page, t->kv_head, panel);
        for (int d = 0; d < cache->summed_dim; d += lanes) {
            const half *square = keys + d * lanes;
            half decoded[MAX_PANEL * MAX_PANEL];
            if (cache->keys.type != LB_KV_F16) {
                dequantize_panel(t, &cache->keys, page, panel, d, lanes);
                t->attn->ctx->kernels->to_halves(decoded, t->space->dequantized, lanes * lanes);
                square = decoded;
            }
            transpose_square(t->values + d * LB_PAGE_TOKENS + panel * lanes * lanes, square, lanes);
        }
    }
}

/* Adds `count` values of a page, from `first` on, to the partial results of `queries` queries. */
static void add_values(const task *t, kv_location first, int count, const float *weights,
                       int queries, float *partials, prefetch_streams *prefetch) {
    const kv_cache *cache = t->attn->cache;
    if (cache->is_latent) transpose_page(t, first.page);
    for (int panel = 0; panel * cache->panel < cache->summed_dim; panel++) {
        matmul_args args = {
            .columns = count,
            .inputs = weights,
            .input_bytes = SCORE_STRIDE * sizeof(float),
            .rows = queries,
            .out = partials + OUTPUT + panel * cache->panel,
            .out_stride = t->attn->partial_size,
            .accumulate = true,
            .prefetch = prefetch,
        };
        if (cache->is_latent) {
            args.weights = t->values + (panel * LB_PAGE_TOKENS + first.offset) * cache->panel;
            t->attn->ctx->kernels->matmul[LB_F16](&args);
        } else {
            matmul_kv_panel(t, &cache->values, first.page, panel, first.offset, args);
        }
    }
}

/* Returns the end of the positions that the task's last query finds in its sequence's pages. */
static int paged_end(const task *t) {
    return t->attn->ctx->step->places[row_of_query(t, t->block.count - 1)].paged;
}

/* Returns streams over the keys or values of the split at `start`, as many for each page. */
static prefetch_streams split_streams(const task *t, const kv_layout *layout, int kv_head,
                                      int start) {
    const op_call *ctx = t->attn->ctx;
    const kv_cache *cache = t->attn->cache;
    const lb_sequence *sequence = sequence_of(ctx->step, row_of_query(t, 0));
    const int per_page = ctx->kernels->streams / (SPLIT_TOKENS / LB_PAGE_TOKENS);
    const size_t spacing = (layout->scales_at - layout->codes_at) / (size_t)per_page;
    prefetch_streams streams = idle_streams(t->space);
    uintptr_t *next = streams.at;
    for (int at = start; at < imin(start + SPLIT_TOKENS, paged_end(t)); at += LB_PAGE_TOKENS) {
        const int page = paged_location(&cache->paging, sequence, at).page;
        for (int i = 0; i < per_page; i++)
            *next++ = (uintptr_t)panel_of(cache, layout, page, kv_head, 0) + (size_t)i * spacing;
    }
    return streams;
}

/* Returns streams over the keys that this thread will probably read after the split at `start`. */
static prefetch_streams next_key_streams(const task *t, int start) {
    const kv_cache *cache = t->attn->cache;
    if (start + SPLIT_TOKENS < paged_end(t))
        return split_streams(t, &cache->keys, t->kv_head, start + SPLIT_TOKENS);
    return split_streams(t, &cache->keys, (t->kv_head + 1) % cache->n_kv_heads, 0);
}

static int clamp_to_split(int offset) { return imax(0, imin(offset, SPLIT_TOKENS)); }

/* The offsets in a split that a query sees. Those below `paged` lie in the sequence's pages, and
 * the rest are the drafts on the path to `row`. An empty range has an `end` of 0. */
typedef struct {
    int row;
    int first, paged, end;
} kv_range;

static kv_range visible_range(const task *t, int query, int start) {
    const op_call *ctx = t->attn->ctx;
    const int row = row_of_query(t, query);
    const int last_visible_row = last_visible_row_of(ctx->op, ctx->step, row);
    kv_range range = {
        .row = last_visible_row,
        .first =
            clamp_to_split(first_visible_position(&ctx->cache->paging, ctx->step, row) - start),
        .paged = clamp_to_split(ctx->step->places[last_visible_row].paged - start),
        .end = clamp_to_split(ctx->step->rows[last_visible_row].position + 1 - start),
    };
    static_assert(SPLIT_TOKENS == 2 * LB_BLOCK_TOKENS, "a block mask must leave a single range");
    if (ctx->in[1].data) {
        const int head = head_of_query(t, query);
        if (is_masked(ctx, row, head, start)) range.first = imax(range.first, LB_BLOCK_TOKENS);
        if (is_masked(ctx, row, head, start + LB_BLOCK_TOKENS)) {
            range.end = imin(range.end, LB_BLOCK_TOKENS);
            range.paged = imin(range.paged, range.end);
        }
    }
    if (range.first >= range.end) return (kv_range){.row = last_visible_row, .first = SPLIT_TOKENS};
    return range;
}

/* Computes the partial results of all the task's queries over the split at `start`. */
static void attend_queries(const task *t, int start, float *partials) {
    const step_plan *step = t->attn->ctx->step;
    const kernel_set *kernels = t->attn->ctx->kernels;
    const kv_cache *cache = t->attn->cache;
    const kv_paging *paging = &cache->paging;
    const lb_sequence *sequence = sequence_of(step, row_of_query(t, 0));
    const int count = t->block.count;
    workspace *space = t->space;
    space->transposed_page = LB_NONE;

    /* The queries go together over every page and draft that any of them sees. */
    kv_range ranges[BLOCK_QUERIES];
    int first = SPLIT_TOKENS;
    int end = 0;
    int drafts = 0;
    for (int i = 0; i < count; i++) {
        const kv_range range = visible_range(t, i, start);
        ranges[i] = range;
        first = imin(first, range.first / LB_PAGE_TOKENS * LB_PAGE_TOKENS);
        end = imax(end, range.paged);
        if (range.end > range.paged) drafts = imax(drafts, step->places[range.row].draft_index + 1);
    }

    prefetch_streams prefetch = split_streams(t, &cache->values, t->kv_head, start);
    for (int at = first; at < end; at += LB_PAGE_TOKENS)
        score_page(t, paged_location(paging, sequence, start + at).page,
                   imin(LB_PAGE_TOKENS, end - at), &space->scores[0][at], SCORE_STRIDE, &prefetch);
    score_page(t, paging->draft_page, drafts, space->drafts[0], LB_PAGE_TOKENS, &prefetch);

    memset(partials, 0, (size_t)count * t->attn->partial_size * sizeof(float));
    for (int i = 0; i < count; i++) {
        const kv_range range = ranges[i];
        float *scores = space->scores[i];
        float *partial = partial_at(t->attn, partials, i);
        for (int at = range.paged; at < range.end; at++)
            scores[at] =
                space->drafts[i][location_seen_by(paging, step, range.row, start + at).offset];
        for (int at = 0; at < imin(range.first, range.end); at++) scores[at] = -INFINITY;
        partial[ROW_MAX] = kernels->max(scores, range.end);
        partial[ROW_SUM] = kernels->exp_sum(scores, scores, range.end, partial[ROW_MAX], 1);
        for (int at = range.paged; at < range.end; at++)
            space->drafts[i][at - range.paged] = scores[at];
        /* A weight of zero leaves a sum's bits alone, so all queries can go as far as any. */
        for (int at = range.paged; at < end; at++) scores[at] = 0;
    }

    prefetch = next_key_streams(t, start);
    for (int at = first; at < end; at += LB_PAGE_TOKENS)
        add_values(t, paged_location(paging, sequence, start + at), imin(LB_PAGE_TOKENS, end - at),
                   &space->scores[0][at], count, partials, &prefetch);
    for (int i = 0; i < count; i++)
        for (int at = ranges[i].paged; at < ranges[i].end; at++)
            add_values(t, location_seen_by(paging, step, ranges[i].row, start + at), 1,
                       &space->drafts[i][at - ranges[i].paged], 1, partial_at(t->attn, partials, i),
                       &prefetch);
}

/* A block mask hides a far split from most queries, so only the runs that see it are computed. */
static void attend_split(const task *t, int start, float *partials) {
    for (int first = 0, end; first < t->block.count; first = end + 1) {
        const bool has_mask = t->attn->ctx->in[1].data;
        end = has_mask ? first : t->block.count;
        while (end < t->block.count && visible_range(t, end, start).end) end++;
        if (end < t->block.count) partial_at(t->attn, partials, end)[ROW_SUM] = 0;
        if (end == first) continue;
        task run = *t;
        run.block = (query_block){.first = t->block.first + first, .count = end - first};
        run.queries = partial_at(t->attn, t->queries, first);
        attend_queries(&run, start, partial_at(t->attn, partials, first));
    }
}

/* Merges one split's partial results into the task's, by the online softmax rule. */
static void merge_split(const task *t, float *partials) {
    for (int i = 0; i < t->block.count; i++) {
        float *restrict merged = partial_at(t->attn, t->merged, i);
        const float *split = partial_at(t->attn, partials, i);
        if (split[ROW_SUM] == 0) continue; /* The query sees nothing of this split. */
        if (merged[ROW_SUM] == 0) {
            memcpy(merged, split, t->attn->partial_size * sizeof(float));
            continue;
        }
        const float row_max = merged[ROW_MAX] > split[ROW_MAX] ? merged[ROW_MAX] : split[ROW_MAX];
        const float merged_scale = expf(merged[ROW_MAX] - row_max);
        const float split_scale = expf(split[ROW_MAX] - row_max);
        merged[ROW_MAX] = row_max;
        merged[ROW_SUM] = merged[ROW_SUM] * merged_scale + split[ROW_SUM] * split_scale;
        for (int d = OUTPUT; d < OUTPUT + t->attn->cache->summed_dim; d++)
            merged[d] = merged[d] * merged_scale + split[d] * split_scale;
    }
}

static query_block block_for(const attention *attn, int first, int count) {
    const op_call *ctx = attn->ctx;
    int first_position = MAX_CONTEXT;
    int last_position = 0;
    for (int row = first / attn->gqa_ratio; row * attn->gqa_ratio < first + count; row++) {
        const int last_visible_row = last_visible_row_of(ctx->op, ctx->step, row);
        first_position =
            imin(first_position, first_visible_position(&ctx->cache->paging, ctx->step, row));
        last_position = imax(last_position, ctx->step->rows[last_visible_row].position);
    }
    const int first_split = first_position / SPLIT_TOKENS;
    return (query_block){first, count, first_split, last_position / SPLIT_TOKENS + 1 - first_split};
}

static float *partials_of_split(const task *t, int split) {
    const attention *attn = t->attn;
    const size_t queries = (size_t)(attn->ctx->rows * attn->gqa_ratio);
    const size_t index = ((size_t)t->kv_head * (size_t)attn->max_splits + (size_t)split) * queries;
    return partial_at(attn, attn->split_partials + index * attn->partial_size, t->block.first);
}

/* Each index is one split of one task. */
static void attend_splits(void *data, int begin, int end, int worker) {
    const attention *attn = data;
    for (int index = begin; index < end; index++) {
        const task t = task_for(attn, index / attn->max_splits, worker);
        const int split = index % attn->max_splits;
        const int start = (t.block.first_split + split) * SPLIT_TOKENS;
        if (index == begin || split == 0) gather_queries(&t);
        if (split < t.block.splits) attend_split(&t, start, partials_of_split(&t, split));
    }
}

static void write_result(const task *t, int query) {
    const op_call *ctx = t->attn->ctx;
    const kv_cache *cache = ctx->cache;
    float *merged = partial_at(t->attn, t->merged, query);
    float total = merged[ROW_SUM];
    if (ctx->op->weights[0]) total += expf(sink_of(ctx, head_of_query(t, query)) - merged[ROW_MAX]);
    const float scale = 1 / total;
    float *sums = merged + OUTPUT;
    for (int d = 0; d < cache->summed_dim; d++) sums[d] *= scale;
    unrotate_for(cache->values.type, sums, cache->head_dim);
    memcpy(head_in(t, ctx->out[0], cache->value_dim, query), sums,
           (size_t)cache->value_dim * sizeof(float));
}

/* Each index is a whole task. Its splits are computed here, unless attend_splits has done that. */
static void attend_tasks(void *data, int begin, int end, int worker) {
    const attention *attn = data;
    for (int index = begin; index < end; index++) {
        const task t = task_for(attn, index, worker);
        if (!attn->split_partials) gather_queries(&t);
        memset(t.merged, 0, (size_t)t.block.count * attn->partial_size * sizeof(float));
        for (int split = 0; split < t.block.splits; split++) {
            const int start = (t.block.first_split + split) * SPLIT_TOKENS;
            if (!attn->split_partials) attend_split(&t, start, t.partials);
            merge_split(&t, attn->split_partials ? partials_of_split(&t, split) : t.partials);
        }
        for (int i = 0; i < t.block.count; i++) write_result(&t, i);
    }
}

static attention attention_for(const op_call *ctx) {
    const kv_cache *cache = ctx->cache;
    return (attention){
        .ctx = ctx,
        .cache = cache,
        .gqa_ratio = ctx->in[0].width / (cache->n_kv_heads * cache->head_dim),
        .partial_size = (size_t)(OUTPUT + cache->padded_dim),
    };
}

static size_t block_list_bytes(const attention *attn) {
    const size_t blocks_per_row = (size_t)ceil_div(attn->gqa_ratio, BLOCK_QUERIES);
    return round_up((size_t)attn->ctx->rows * blocks_per_row * sizeof(query_block),
                    CACHE_LINE_BYTES);
}

/* Cuts each sequence's queries into blocks, and returns the number of blocks. */
static int list_blocks(attention *attn) {
    const lb_row *rows = attn->ctx->step->rows;
    const int row_count = attn->ctx->rows;
    int count = 0;
    int query = 0;
    for (int row = 0; row < row_count; row++) {
        if (row + 1 < row_count && rows[row + 1].sequence == rows[row].sequence) continue;
        const int end = (row + 1) * attn->gqa_ratio;
        while (query < end) {
            const query_block block = block_for(attn, query, imin(BLOCK_QUERIES, end - query));
            attn->blocks[count++] = block;
            attn->max_splits = imax(attn->max_splits, block.splits);
            query += block.count;
        }
    }
    return count;
}

static void run_attention(op_call *ctx) {
    attention attn = attention_for(ctx);
    attn.blocks = (query_block *)ctx->shared_scratch;
    const int tasks = list_blocks(&attn) * ctx->cache->n_kv_heads;
    if (ctx->rows <= MAX_SPLIT_KV_ROWS && attn.max_splits > 1) {
        attn.split_partials = (float *)(ctx->shared_scratch + block_list_bytes(&attn));
        pool_for(ctx->pool, tasks * attn.max_splits, attend_splits, &attn);
    }
    pool_for(ctx->pool, tasks, attend_tasks, &attn);
}

static scratch_size attention_scratch(const op_call *ctx) {
    const attention attn = attention_for(ctx);
    const size_t partial_bytes = attn.partial_size * sizeof(float);
    const int rows = imin(ctx->rows, MAX_SPLIT_KV_ROWS);
    const size_t queries = (size_t)(rows * attn.gqa_ratio * ctx->cache->n_kv_heads);
    const size_t splits = (size_t)ceil_div(ctx->spec->context, SPLIT_TOKENS);
    const size_t transposed = ctx->cache->is_latent ? (size_t)ctx->cache->summed_dim : 0;
    return (scratch_size){
        .shared = block_list_bytes(&attn) + queries * splits * partial_bytes,
        .per_worker = sizeof(workspace) + 3 * BLOCK_QUERIES * partial_bytes +
                      transposed * LB_PAGE_TOKENS * sizeof(half),
    };
}

const cpu_op ATTENTION_OP = {run_attention, attention_scratch};
