/* Writing to the KV cache, and reading a head back. */
#include "cpu/ops.h"

static kv_side next_side(kv_cache *c, int type, int lines, int lanes) {
    const size_t panel_bytes = (size_t)(lines * c->panel * KV_BITS[type] / 8);
    const size_t start = c->head_bytes, scales = start + (size_t)(lanes / c->panel) * panel_bytes;
    c->head_bytes =
        scales +
        (type == LB_KV_F16 ? 0 : (size_t)(c->head_dim / BLOCK) * LB_PAGE_TOKENS * sizeof(half));
    return (kv_side){type, start, panel_bytes, scales};
}

kv_cache cache_for(const lb_program_spec *program, int index, int panel) {
    const lb_cache_spec spec = program->caches[index];
    kv_cache c = {.heads = spec.heads,
                  .head_dim = spec.head_dim,
                  .panel = panel,
                  .paging = paging_for(program, spec),
                  .padded_dim = ceil_div(spec.head_dim, panel) * panel};
    c.keys = next_side(&c, spec.key_type, c.head_dim, LB_PAGE_TOKENS);
    c.values = next_side(&c, spec.value_type, LB_PAGE_TOKENS, c.padded_dim);
    return c;
}

/* Where one value of a head lies. */
typedef struct {
    uint8_t *panel;
    int line, lane;
} cell;

INLINE cell cell_of(const kv_cache *c, const kv_side *side, kv_slot slot, int head, int dimension) {
    const bool is_key = side == &c->keys;
    const int across = is_key ? slot.offset : dimension;
    return (cell){panel_of(c, side, slot.page, head, across >> __builtin_ctz((unsigned)c->panel)),
                  is_key ? dimension : slot.offset, across & (c->panel - 1)};
}

static half *half_at(const kv_cache *c, cell at) {
    return (half *)at.panel + at.line * c->panel + at.lane;
}

/* Some bits of a word. */
typedef struct {
    uint32_t *word, mask;
    int shift;
} field;

/* A code's even number of low bits, or its odd top bit. */
INLINE field field_of(const kv_cache *c, int type, cell at, bool top) {
    const int bits = KV_BITS[type], low = bits & ~1, line = at.line % BLOCK;
    const int bit = top ? BLOCK * low + line : low * line, word = at.line / BLOCK * bits + bit / 32;
    return (field){(uint32_t *)at.panel + word * c->panel + at.lane, top ? 1 : (1u << low) - 1,
                   bit % 32};
}

static uint32_t get_field(field f) { return *f.word >> f.shift & f.mask; }

static void set_field(field f, uint32_t value) {
    *f.word = (*f.word & ~(f.mask << f.shift)) | (value & f.mask) << f.shift;
}

void read_head(const kv_cache *c, const kv_side *side, kv_slot slot, int head, float *out) {
    const int type = side->type, bits = KV_BITS[type];
    for (int d = 0; d < c->head_dim; d++) {
        const cell at = cell_of(c, side, slot, head, d);
        if (type == LB_KV_F16) {
            out[d] = from_half(*half_at(c, at));
            continue;
        }
        const uint32_t top = bits % 2 ? get_field(field_of(c, type, at, true)) << (bits - 1) : 0;
        const half scale =
            scales_of(c, side, slot.page, head)[d / BLOCK * LB_PAGE_TOKENS + slot.offset];
        out[d] =
            from_half(scale) * kv_level(type, (int)(top | get_field(field_of(c, type, at, false))));
    }
    unrotate_for(type, out, c->head_dim);
}

static void write_codes(const kv_cache *c, const kv_side *side, kv_slot slot, int head,
                        const float *x) {
    const int type = side->type, bits = KV_BITS[type];
    float rotated[MAX_HEAD_DIM];
    rotate_for(type, memcpy(rotated, x, (size_t)c->head_dim * sizeof(float)), c->head_dim);
    for (int start = 0; start < c->head_dim; start += BLOCK) {
        uint8_t codes[BLOCK];
        scales_of(c, side, slot.page, head)[start / BLOCK * LB_PAGE_TOKENS + slot.offset] =
            kv_quantize(type, rotated + start, codes);
        for (int i = 0; i < BLOCK; i++) {
            const cell at = cell_of(c, side, slot, head, start + i);
            set_field(field_of(c, type, at, false), codes[i]);
            if (bits % 2) set_field(field_of(c, type, at, true), (uint32_t)codes[i] >> (bits - 1));
        }
    }
}

static void write_head(const op_call *call, const kv_side *side, kv_slot slot, int head,
                       const float *x) {
    const kv_cache *c = call->cache;
    const int size = c->head_dim, panel = c->panel;
    if (side->type != LB_KV_F16) {
        write_codes(c, side, slot, head, x);
    } else if (side == &c->keys) {
        half halves[MAX_HEAD_DIM], *key = half_at(c, cell_of(c, side, slot, head, 0));
        call->kernels->to_halves(halves, x, size);
        for (int i = 0; i < size; i++) key[i * panel] = halves[i];
    } else {
        for (int i = 0; i < size; i += panel)
            call->kernels->to_halves(half_at(c, cell_of(c, side, slot, head, i)), x + i,
                                     imin(panel, size - i));
    }
}

/* Heads are the tasks, because neighbouring rows share cache lines, and even words. */
static void store_heads(void *context, int begin, int end, int worker) {
    (void)worker;
    const op_call *c = context;
    const kv_cache *cache = c->cache;
    for (int head = begin; head < end; head++)
        for (int row = 0; row < c->rows; row++) {
            const kv_slot slot =
                slot_seen_by(&cache->paging, c->step, row, c->step->rows[row].position);
            write_head(c, &cache->keys, slot, head, row_of(c->in[0], row) + head * cache->head_dim);
            write_head(c, &cache->values, slot, head,
                       row_of(c->in[1], row) + head * cache->head_dim);
        }
}

static void store_kv(op_call *c) { pool_for(c->pool, c->cache->heads, store_heads, c); }

const cpu_op STORE_KV_OP = {store_kv, NULL};
