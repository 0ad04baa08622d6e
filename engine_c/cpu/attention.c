/* Paged attention. A query's past is cut into spans at fixed positions; each span gives a partial
 * result, and these are merged in order. Which thread takes a span, which queries go with it and
 * where its pages lie change nothing in that arithmetic. */
#include "cpu/ops.h"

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
} query_block;

typedef struct {
    const op_call *call;
    const kv_cache *cache;
    int group, spans;
    size_t partial_size; /* floats */
    query_block *blocks;
    float *partials; /* [KV head][span][query], when spans are shared out */
} attention;

typedef struct {
    float scores[QUERIES][SCORES];
    float drafts[QUERIES][LB_PAGE_TOKENS]; /* scores by draft slot, then weights by depth */
    float rest[];                          /* [QUERIES] queries, partials, merged partials */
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

static float *head_of_query(const task *t, cpu_buffer buffer, int i) {
    const int head = t->head * t->a->group + (t->block.first + i) % t->a->group;
    return row_of(buffer, row_of_query(t, i)) + head * t->a->cache->head_dim;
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
    }
}

/* Scores every query against the first `count` keys of a page, while fetching its values. */
static void score_page(const task *t, int page, int count, float *out, size_t stride) {
    const kv_cache *cache = t->a->cache;
    const half *values = value_at(cache, (kv_slot){page, 0}, t->head, 0);
    for (int offset = 0; offset < count; offset += cache->panel)
        t->a->call->kernels->multiply[LB_F16](&(product){
            .weights = key_at(cache, (kv_slot){page, offset}, t->head, 0),
            .columns = cache->head_dim,
            .inputs = t->queries,
            .input_bytes = t->a->partial_size * sizeof(float),
            .rows = t->block.count,
            .out = out + offset,
            .out_stride = stride,
            .next = values + offset * cache->head_dim,
        });
}

/* Adds `count` values from `slot` on to the sums of `rows` queries, while fetching `next`. */
static void add_values(const task *t, kv_slot slot, int count, const float *weights, int rows,
                       float *partials, const half *next) {
    const kv_cache *cache = t->a->cache;
    for (int d = 0; d < cache->head_dim; d += cache->panel)
        t->a->call->kernels->multiply[LB_F16](&(product){
            .weights = value_at(cache, slot, t->head, d),
            .columns = count,
            .inputs = weights,
            .input_bytes = SCORES * sizeof(float),
            .rows = rows,
            .out = partials + SUMS + d,
            .out_stride = t->a->partial_size,
            .accumulate = true,
            .next = next ? next + d * LB_PAGE_TOKENS : NULL,
        });
}

/* The keys that this thread will probably read in place of those at `position`. */
static const half *keys_after(const task *t, int position) {
    const step_plan *s = t->a->call->step;
    const int last_row = row_of_query(t, t->block.count - 1);
    const lb_sequence *sequence = sequence_of(s, last_row);
    if (position + SPAN < s->places[last_row].paged)
        return head_in_page(t->a->cache, paged_slot(sequence, position + SPAN).page, t->head);
    return head_in_page(t->a->cache, paged_slot(sequence, position % SPAN).page,
                        (t->head + 1) % t->a->cache->heads);
}

static int within_span(int count) { return imax(0, imin(count, SPAN)); }

static void attend_span(const task *t, int start, float *partials) {
    const step_plan *s = t->a->call->step;
    const kernel_set *kernels = t->a->call->kernels;
    const kv_cache *cache = t->a->cache;
    const lb_sequence *sequence = sequence_of(s, row_of_query(t, 0));
    const int count = t->block.count;
    workspace *w = t->space;

    int rows[QUERIES], paged[QUERIES], visible[QUERIES], reach = 0;
    bool sees_drafts = false;
    for (int i = 0; i < count; i++) {
        rows[i] = row_of_query(t, i);
        paged[i] = within_span(s->places[rows[i]].paged - start);
        visible[i] = within_span(s->rows[rows[i]].position + 1 - start);
        reach = imax(reach, paged[i]);
        sees_drafts |= visible[i] > paged[i];
    }

    for (int at = 0; at < reach; at += LB_PAGE_TOKENS)
        score_page(t, paged_slot(sequence, start + at).page, imin(LB_PAGE_TOKENS, reach - at),
                   &w->scores[0][at], SCORES);
    if (sees_drafts) score_page(t, cache->draft_page, LB_MAX_DRAFTS, w->drafts[0], LB_PAGE_TOKENS);

    memset(partials, 0, (size_t)count * t->a->partial_size * sizeof(float));
    for (int i = 0; i < count; i++) {
        float *scores = w->scores[i], *partial = partial_at(t->a, partials, i);
        for (int at = paged[i]; at < visible[i]; at++)
            scores[at] = w->drafts[i][slot_seen_by(cache, s, rows[i], start + at).offset];
        partial[PEAK] = kernels->max(scores, visible[i]);
        partial[TOTAL] = kernels->exp_sum(scores, scores, visible[i], partial[PEAK], 1);
        for (int at = paged[i]; at < visible[i]; at++) w->drafts[i][at - paged[i]] = scores[at];
        /* A weight of zero leaves a sum's bits alone, so all queries can go as far as any. */
        for (int at = paged[i]; at < reach; at++) scores[at] = 0;
    }

    for (int at = 0; at < reach; at += LB_PAGE_TOKENS)
        add_values(t, paged_slot(sequence, start + at), imin(LB_PAGE_TOKENS, reach - at),
                   &w->scores[0][at], count, partials, keys_after(t, start + at));
    for (int i = 0; i < count; i++)
        for (int at = paged[i]; at < visible[i]; at++)
            add_values(t, slot_seen_by(cache, s, rows[i], start + at), 1,
                       &w->drafts[i][at - paged[i]], 1, partial_at(t->a, partials, i), NULL);
}

static void merge(const task *t, int span, float *partials) {
    const int head_dim = t->a->cache->head_dim;
    if (span == 0) {
        memcpy(t->merged, partials, (size_t)t->block.count * t->a->partial_size * sizeof(float));
        return;
    }
    for (int i = 0; i < t->block.count; i++) {
        float *restrict sum = partial_at(t->a, t->merged, i);
        const float *part = partial_at(t->a, partials, i);
        if (part[TOTAL] == 0) continue; /* the span lies in this query's future */
        const float peak = sum[PEAK] > part[PEAK] ? sum[PEAK] : part[PEAK];
        const float old = expf(sum[PEAK] - peak), new = expf(part[PEAK] - peak);
        sum[PEAK] = peak;
        sum[TOTAL] = sum[TOTAL] * old + part[TOTAL] * new;
        for (int d = SUMS; d < SUMS + head_dim; d++) sum[d] = sum[d] * old + part[d] * new;
    }
}

static int span_count(const task *t) {
    int last = 0;
    for (int row = row_of_query(t, 0); row <= row_of_query(t, t->block.count - 1); row++)
        last = imax(last, t->a->call->step->rows[row].position);
    return last / SPAN + 1;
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
        if (span < span_count(&t)) attend_span(&t, span * SPAN, shared_partials(&t, span));
    }
}

/* Merges the spans of whole tasks, computing them first unless that was shared out. */
static void attend_blocks(void *context, int begin, int end, int worker) {
    const attention *a = context;
    for (int index = begin; index < end; index++) {
        const task t = task_for(a, index, worker);
        if (!a->partials) gather_queries(&t);
        for (int span = 0, spans = span_count(&t); span < spans; span++) {
            if (!a->partials) attend_span(&t, span * SPAN, t.partials);
            merge(&t, span, a->partials ? shared_partials(&t, span) : t.partials);
        }
        for (int i = 0; i < t.block.count; i++) {
            const float *sum = partial_at(a, t.merged, i), scale = 1 / sum[TOTAL];
            float *out = head_of_query(&t, a->call->out[0], i);
            for (int d = 0; d < a->cache->head_dim; d++) out[d] = sum[SUMS + d] * scale;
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
        a.spans = imax(a.spans, rows[row].position / SPAN + 1);
        if (row + 1 < c->rows && rows[row + 1].sequence == rows[row].sequence) continue;
        for (const int end = (row + 1) * a.group; first < end; first += a.blocks[blocks++].count)
            a.blocks[blocks] = (query_block){first, imin(QUERIES, end - first)};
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
