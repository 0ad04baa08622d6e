/* Writing to the KV cache. */
#include "cpu/ops.h"

/* Heads are the tasks, because neighbouring rows' keys share cache lines. */
static void store_heads(void *context, int begin, int end, int worker) {
    (void)worker;
    const op_call *c = context;
    const kv_cache *cache = c->cache;
    const int size = cache->head_dim, panel = cache->panel;
    half halves[MAX_HEAD_DIM];
    for (int head = begin; head < end; head++)
        for (int row = 0; row < c->rows; row++) {
            const kv_slot slot = slot_seen_by(cache, c->step, row, c->step->rows[row].position);
            half *key = key_at(cache, slot, head, 0);
            c->kernels->to_halves(halves, row_of(c->in[0], row) + head * size, size);
            for (int i = 0; i < size; i++) key[i * panel] = halves[i];
            for (int i = 0; i < size; i += panel)
                c->kernels->to_halves(value_at(cache, slot, head, i),
                                      row_of(c->in[1], row) + head * size + i,
                                      imin(panel, size - i));
        }
}

static void store_kv(op_call *c) { pool_for(c->pool, c->cache->heads, store_heads, c); }

const cpu_op STORE_KV_OP = {store_kv, NULL};

void copy_slot(const kv_cache *cache, kv_slot to, kv_slot from) {
    for (int head = 0; head < cache->heads; head++)
        for (int i = 0; i < cache->head_dim; i++) {
            *key_at(cache, to, head, i) = *key_at(cache, from, head, i);
            *value_at(cache, to, head, i) = *value_at(cache, from, head, i);
        }
}
