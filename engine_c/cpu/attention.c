/* Paged attention. A query's past is cut into spans at fixed positions; each span gives a partial
 * result, and these are merged in order. Which thread takes a span, which queries go with it and
 * where its pages lie change nothing in that arithmetic. */
#include "cpu/ops.h"
#include "cpu/panels.h"

enum {
    SPAN = 256,
    QUERIES = 48,       /* that share one reading of a span's keys and values */
    SCORES = SPAN + 16, /* a row of scores, off the stride at which cache sets collide */
    SPLIT_ROWS = 32,    /* steps this small have too few queries, so threads share out spans */
    PEAK = 0,
    TOTAL = 1,
    SUMS = 16, /* the layout of a partial result */
};

/* Queries of one sequence. They are numbered row * group + head in the group, where the group is
 * the query heads that share a KV head. */
typedef struct {
    int first, count;
    int first_span, spans; /* that any of them sees */
} query_block;

typedef struct {
    const op_call *call;
    const kv_cache *cache;
    int group, spans;    /* the most that any task has */
    size_t partial_size; /* floats */
    query_block *blocks;
    float *partials; /* [KV head][span][query], when spans are shared out */
} attention;

typedef struct {
    float scores[QUERIES][SCORES];
    float drafts[QUERIES][LB_PAGE_TOKENS];    /* scores by draft slot, then weights by depth */
    float expanded[MAX_HEAD_DIM * MAX_PANEL]; /* a panel of a quantised cache */
    float rest[];                             /* [QUERIES] queries, partials, merged partials */
} workspace;

/* One block's work on one KV head. */
typedef struct {
    const attention *a;
    query_block block;
    int head;
    workspace *space;
    float *queries, *partials, *merged;
} task;

static int row_of_query(const task *t, int i) { return (t->block.first + i) / t->a->group; }

static int query_head(const task *t, int i) {
    return t->head * t->a->group + (t->block.first + i) % t->a->group;
}

static float *head_of_query(const task *t, cpu_buffer buffer, int i) {
    return row_of(buffer, row_of_query(t, i)) + query_head(t, i) * t->a->cache->head_dim;
}

static float *partial_at(const attention *a, float *partials, int i) {
    return partials + (size_t)i * a->partial_size;
}

static task task_for(const attention *a, int index, int worker) {
    workspace *space = scratch_of(a->call, worker);
    const int heads = a->cache->heads;
    return (task){a,
                  a->blocks[index / heads],
                  index % heads,
                  space,
                  space->rest,
                  partial_at(a, space->rest, QUERIES),
                  partial_at(a, space->rest, 2 * QUERIES)};
}

static void gather_queries(const task *t) {
    const op_call *c = t->a->call;
    for (int i = 0; i < t->block.count; i++) {
        const float *from = head_of_query(t, c->in[0], i);
        float *to = partial_at(t->a, t->queries, i), scale = c->op->scalar;
        for (int d = 0; d < c->cache->head_dim; d++) to[d] = from[d] * scale;
        rotate_for(c->cache->keys.type, to, c->cache->head_dim);
    }
}

/* Multiplies by `p.columns` lines of a side's panel, from `line` on. */
static void multiply_side(const task *t, const kv_side *side, int page, int panel, int line,
                          product p) {
    const kv_cache *cache = t->a->cache;
    const kernel_set *kernels = t->a->call->kernels;
    const uint8_t *stored = panel_of(cache, side, page, t->head, panel);
    if (side->type == LB_KV_F16) {
        p.weights = (const half *)stored + line * cache->panel;
        kernels->multiply[LB_F16](&p);
        return;
    }
    for (size_t at = 0; at < side->panel_bytes; at += LINE)
        fetch_burst(&p.ahead->at[at / LINE % (size_t)kernels->streams], LINE);
    const bool is_values = side == &cache->values;
    const int lane = panel * cache->panel;
    kernels->expand[side->type](&(expansion){
        .codes = (const uint32_t *)stored,
        .scales = scales_of(cache, side, page, t->head) +
                  (is_values ? lane / BLOCK * LB_PAGE_TOKENS : lane),
        .scales_by_line = is_values,
        .first = line,
        .count = p.columns,
        .out = t->space->expanded,
    });
    streams idle = idle_streams(p.weights = t->space->expanded);
    p.ahead = &idle;
    kernels->multiply[LB_F32](&p);
}

/* Scores every query against the first `count` keys of a page. */
static void score_page(const task *t, int page, int count, float *out, size_t stride,
                       streams *ahead) {
    const kv_cache *cache = t->a->cache;
    for (int panel = 0; panel * cache->panel < count; panel++)
        multiply_side(t, &cache->keys, page, panel, 0,
                      (product){
                          .columns = cache->head_dim,
                          .inputs = t->queries,
                          .input_bytes = t->a->partial_size * sizeof(float),
                          .rows = t->block.count,
                          .out = out + panel * cache->panel,
                          .out_stride = stride,
                          .ahead = ahead,
                      });
}

/* Adds `count` values from `slot` on to the sums of `rows` queries. */
static void add_values(const task *t, kv_slot slot, int count, const float *weights, int rows,
                       float *partials, streams *ahead) {
    const kv_cache *cache = t->a->cache;
    for (int panel = 0; panel * cache->panel < cache->head_dim; panel++)
        multiply_side(t, &cache->values, slot.page, panel, slot.offset,
                      (product){
                          .columns = count,
                          .inputs = weights,
                          .input_bytes = SCORES * sizeof(float),
                          .rows = rows,
                          .out = partials + SUMS + panel * cache->panel,
                          .out_stride = t->a->partial_size,
                          .accumulate = true,
                          .ahead = ahead,
                      });
}

static int paged_end(const task *t) {
    return t->a->call->step->places[row_of_query(t, t->block.count - 1)].paged;
}

/* Each page has its share of the streams. */
static streams side_of_span(const task *t, const kv_side *side, int head, int start) {
    const kv_cache *cache = t->a->cache;
    const lb_sequence *sequence = sequence_of(t->a->call->step, row_of_query(t, 0));
    const int share = t->a->call->kernels->streams / (SPAN / LB_PAGE_TOKENS);
    const size_t apart = (side->scales - side->start) / (size_t)share;
    streams s = idle_streams(t->space);
    uintptr_t *stream = s.at;
    for (int at = start; at < imin(start + SPAN, paged_end(t)); at += LB_PAGE_TOKENS) {
        const int page = paged_slot(&cache->paging, sequence, at).page;
        for (int i = 0; i < share; i++)
            *stream++ = (uintptr_t)panel_of(cache, side, page, head, 0) + (size_t)i * apart;
    }
    return s;
}

/* The keys that this thread will probably read after those of the span at `start`. */
static streams keys_after(const task *t, int start) {
    const kv_cache *cache = t->a->cache;
    return start + SPAN < paged_end(t)
               ? side_of_span(t, &cache->keys, t->head, start + SPAN)
               : side_of_span(t, &cache->keys, (t->head + 1) % cache->heads, 0);
}

static int within_span(int count) { return imax(0, imin(count, SPAN)); }

/* What a query sees of a span: from `first` to `end`, of which those below `paged` are in pages. */
typedef struct {
    int row, first, paged, end;
} view;

static view view_of(const task *t, int query, int start) {
    const op_call *c = t->a->call;
    const int own = row_of_query(t, query), row = viewer_of(c->op, c->step, own);
    view seen = {row, within_span(first_seen(&c->cache->paging, c->step, own) - start),
                 within_span(c->step->places[row].paged - start),
                 within_span(c->step->rows[row].position + 1 - start)};
    _Static_assert(SPAN == 2 * LB_BLOCK_TOKENS, "a mask must leave one stretch of a span");
    if (c->in[1].data && is_masked(c, own, query_head(t, query), start))
        seen.first = imax(seen.first, LB_BLOCK_TOKENS);
    if (c->in[1].data && is_masked(c, own, query_head(t, query), start + LB_BLOCK_TOKENS))
        seen.paged = imin(seen.paged, seen.end = imin(seen.end, LB_BLOCK_TOKENS));
    return seen.first < seen.end ? seen : (view){row, SPAN, 0, 0};
}

static void attend_together(const task *t, int start, float *partials) {
    const step_plan *s = t->a->call->step;
    const kernel_set *kernels = t->a->call->kernels;
    const kv_cache *cache = t->a->cache;
    const lb_sequence *sequence = sequence_of(s, row_of_query(t, 0));
    const int count = t->block.count;
    workspace *w = t->space;

    view views[QUERIES];
    int from = SPAN, reach = 0, drafts = 0;
    for (int i = 0; i < count; i++) {
        const view v = views[i] = view_of(t, i, start);
        from = imin(from, v.first / LB_PAGE_TOKENS * LB_PAGE_TOKENS);
        reach = imax(reach, v.paged);
        if (v.end > v.paged) drafts = imax(drafts, s->places[v.row].draft_slot + 1);
    }

    streams ahead = side_of_span(t, &cache->values, t->head, start);
    for (int at = from; at < reach; at += LB_PAGE_TOKENS)
        score_page(t, paged_slot(&cache->paging, sequence, start + at).page,
                   imin(LB_PAGE_TOKENS, reach - at), &w->scores[0][at], SCORES, &ahead);
    score_page(t, cache->paging.draft_page, drafts, w->drafts[0], LB_PAGE_TOKENS, &ahead);

    memset(partials, 0, (size_t)count * t->a->partial_size * sizeof(float));
    for (int i = 0; i < count; i++) {
        const view v = views[i];
        float *scores = w->scores[i], *partial = partial_at(t->a, partials, i);
        for (int at = v.paged; at < v.end; at++)
            scores[at] = w->drafts[i][slot_seen_by(&cache->paging, s, v.row, start + at).offset];
        for (int at = 0; at < imin(v.first, v.end); at++) scores[at] = -INFINITY;
        partial[PEAK] = kernels->max(scores, v.end);
        partial[TOTAL] = kernels->exp_sum(scores, scores, v.end, partial[PEAK], 1);
        for (int at = v.paged; at < v.end; at++) w->drafts[i][at - v.paged] = scores[at];
        /* A weight of zero leaves a sum's bits alone, so all queries can go as far as any. */
        for (int at = v.paged; at < reach; at++) scores[at] = 0;
    }

    ahead = keys_after(t, start);
    for (int at = from; at < reach; at += LB_PAGE_TOKENS)
        add_values(t, paged_slot(&cache->paging, sequence, start + at),
                   imin(LB_PAGE_TOKENS, reach - at), &w->scores[0][at], count, partials, &ahead);
    for (int i = 0; i < count; i++)
        for (int at = views[i].paged; at < views[i].end; at++)
            add_values(t, slot_seen_by(&cache->paging, s, views[i].row, start + at), 1,
                       &w->drafts[i][at - views[i].paged], 1, partial_at(t->a, partials, i),
                       &ahead);
}

/* A mask leaves a far span to a few queries. Only runs of those then read it. */
static void attend_span(const task *t, int start, float *partials) {
    for (int first = 0, end; first < t->block.count; first = end + 1) {
        end = t->a->call->in[1].data ? first : t->block.count;
        while (end < t->block.count && view_of(t, end, start).end) end++;
        if (end < t->block.count) partial_at(t->a, partials, end)[TOTAL] = 0;
        if (end == first) continue;
        task run = *t;
        run.block = (query_block){.first = t->block.first + first, .count = end - first};
        run.queries = partial_at(t->a, t->queries, first);
        attend_together(&run, start, partial_at(t->a, partials, first));
    }
}

static void merge(const task *t, float *partials) {
    for (int i = 0; i < t->block.count; i++) {
        float *restrict sum = partial_at(t->a, t->merged, i);
        const float *part = partial_at(t->a, partials, i);
        if (part[TOTAL] == 0) continue; /* the query sees nothing of this span */
        if (sum[TOTAL] == 0) {
            memcpy(sum, part, t->a->partial_size * sizeof(float));
            continue;
        }
        const float peak = sum[PEAK] > part[PEAK] ? sum[PEAK] : part[PEAK];
        const float old = expf(sum[PEAK] - peak), new = expf(part[PEAK] - peak);
        sum[PEAK] = peak;
        sum[TOTAL] = sum[TOTAL] * old + part[TOTAL] * new;
        for (int d = SUMS; d < SUMS + t->a->cache->head_dim; d++)
            sum[d] = sum[d] * old + part[d] * new;
    }
}

static void find_spans(const attention *a, query_block *block) {
    const op_call *c = a->call;
    int first = MAX_CONTEXT, last = 0;
    for (int row = block->first / a->group; row * a->group < block->first + block->count; row++) {
        first = imin(first, first_seen(&c->cache->paging, c->step, row));
        last = imax(last, c->step->rows[viewer_of(c->op, c->step, row)].position);
    }
    block->first_span = first / SPAN;
    block->spans = last / SPAN + 1 - block->first_span;
}

static float *shared_partials(const task *t, int span) {
    const size_t queries = (size_t)(t->a->call->rows * t->a->group);
    const size_t index = ((size_t)t->head * (size_t)t->a->spans + (size_t)span) * queries;
    return partial_at(t->a, t->a->partials + index * t->a->partial_size, t->block.first);
}

static void attend_spans(void *context, int begin, int end, int worker) {
    const attention *a = context;
    for (int index = begin; index < end; index++) {
        const task t = task_for(a, index / a->spans, worker);
        const int span = index % a->spans;
        if (index == begin || span == 0) gather_queries(&t);
        if (span < t.block.spans)
            attend_span(&t, (t.block.first_span + span) * SPAN, shared_partials(&t, span));
    }
}

/* Merges the spans of whole tasks, computing them first unless that was shared out. */
static void attend_blocks(void *context, int begin, int end, int worker) {
    const attention *a = context;
    for (int index = begin; index < end; index++) {
        const task t = task_for(a, index, worker);
        if (!a->partials) gather_queries(&t);
        memset(t.merged, 0, (size_t)t.block.count * a->partial_size * sizeof(float));
        for (int span = 0; span < t.block.spans; span++) {
            if (!a->partials) attend_span(&t, (t.block.first_span + span) * SPAN, t.partials);
            merge(&t, a->partials ? shared_partials(&t, span) : t.partials);
        }
        for (int i = 0; i < t.block.count; i++) {
            const float *sum = partial_at(a, t.merged, i), scale = 1 / sum[TOTAL];
            float *out = head_of_query(&t, a->call->out[0], i);
            for (int d = 0; d < a->cache->head_dim; d++) out[d] = sum[SUMS + d] * scale;
            unrotate_for(a->cache->values.type, out, a->cache->head_dim);
        }
    }
}

static attention attention_for(const op_call *c) {
    return (attention){.call = c,
                       .cache = c->cache,
                       .group = c->in[0].width / (c->cache->heads * c->cache->head_dim),
                       .partial_size = (size_t)(SUMS + c->cache->padded_dim)};
}

static size_t block_list_bytes(const attention *a) {
    const size_t most = (size_t)a->call->rows * (size_t)ceil_div(a->group, QUERIES);
    return round_up(most * sizeof(query_block), 64);
}

static void run_attention(op_call *c) {
    attention a = attention_for(c);
    a.blocks = (query_block *)c->shared_scratch;
    const lb_row *rows = c->step->rows;
    int blocks = 0;
    for (int row = 0, first = 0; row < c->rows; row++) {
        if (row + 1 < c->rows && rows[row + 1].sequence == rows[row].sequence) continue;
        for (const int end = (row + 1) * a.group; first < end; first += a.blocks[blocks++].count) {
            a.blocks[blocks] = (query_block){.first = first, .count = imin(QUERIES, end - first)};
            find_spans(&a, &a.blocks[blocks]);
            a.spans = imax(a.spans, a.blocks[blocks].spans);
        }
    }
    const int tasks = blocks * c->cache->heads;
    if (c->rows <= SPLIT_ROWS && a.spans > 1) {
        a.partials = (float *)(c->shared_scratch + block_list_bytes(&a));
        pool_for(c->pool, tasks * a.spans, attend_spans, &a);
    }
    pool_for(c->pool, tasks, attend_blocks, &a);
}

static scratch_size attention_scratch(const op_call *c) {
    const attention a = attention_for(c);
    const size_t partial = a.partial_size * sizeof(float);
    const size_t queries = (size_t)(imin(c->rows, SPLIT_ROWS) * a.group * c->cache->heads);
    return (scratch_size){block_list_bytes(&a) +
                              queries * (size_t)ceil_div(c->spec->context, SPAN) * partial,
                          sizeof(workspace) + 3 * QUERIES * partial};
}

const cpu_op ATTENTION_OP = {run_attention, attention_scratch};
