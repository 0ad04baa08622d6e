/* Writes to the KV cache, and reads a head back. */
#include "cpu/ops.h"

/* Appends the keys or the values to a head's layout. */
static kv_layout append_layout(kv_cache *cache, int type, int columns, int lanes) {
    kv_layout layout = {.type = type, .codes_at = cache->head_bytes};
    layout.panel_bytes = (size_t)(columns * cache->panel * KV_BITS[type] / 8);
    layout.scales_at = layout.codes_at + (size_t)(lanes / cache->panel) * layout.panel_bytes;
    cache->head_bytes = layout.scales_at;
    if (is_quantized_kv(type))
        cache->head_bytes += (size_t)(cache->head_dim / BLOCK) * LB_PAGE_TOKENS * sizeof(half);
    return layout;
}

kv_cache cache_for(const lb_program_spec *program, int index, int panel) {
    const lb_cache_spec spec = program->caches[index];
    kv_cache cache = {
        .n_kv_heads = spec.n_kv_heads,
        .head_dim = spec.head_dim,
        .panel = panel,
        .paging = paging_for(program, spec),
        .padded_dim = ceil_div(spec.head_dim, panel) * panel,
        .value_dim = value_dim_of(spec),
        .summed_dim = summed_dim_of(spec),
        .is_latent = spec.latent_dim > 0,
    };
    cache.keys = append_layout(&cache, spec.key_type, cache.head_dim, LB_PAGE_TOKENS);
    if (cache.is_latent) cache.values = cache.keys;
    else cache.values = append_layout(&cache, spec.value_type, LB_PAGE_TOKENS, cache.padded_dim);
    return cache;
}

/* Where one dimension of a key or a value lies. */
typedef struct {
    uint8_t *panel;
    int column, lane;
} element;

INLINE element element_of(const kv_cache *cache, const kv_layout *layout, kv_location at, int head,
                          int dimension) {
    const bool is_key = layout == &cache->keys;
    const int lane = is_key ? at.offset : dimension;
    /* A panel's width is a power of two, which saves a division for each element. */
    const int panel = lane >> __builtin_ctz((unsigned)cache->panel);
    return (element){
        .panel = panel_of(cache, layout, at.page, head, panel),
        .column = is_key ? dimension : at.offset,
        .lane = lane & (cache->panel - 1),
    };
}

static half *half_at(const kv_cache *cache, element e) {
    return (half *)e.panel + e.column * cache->panel + e.lane;
}

static float *float_at(const kv_cache *cache, element e) {
    return (float *)e.panel + e.column * cache->panel + e.lane;
}

INLINE half *scale_at(const kv_cache *cache, const kv_layout *layout, kv_location at, int head,
                      int dimension) {
    return scales_of(cache, layout, at.page, head) + dimension / BLOCK * LB_PAGE_TOKENS + at.offset;
}

typedef struct {
    uint32_t *word;
    uint32_t mask;
    int shift;
} bit_field;

/* A code is stored as an even number of low bits and, if its width is odd, a top bit. */
typedef enum { LOW_BITS, TOP_BIT } code_part;

INLINE bit_field field_of(const kv_cache *cache, int type, element e, code_part part) {
    const int bits = KV_BITS[type];
    const int low_bits = bits & ~1;
    const int column = e.column % BLOCK;
    const int bit = part == TOP_BIT ? BLOCK * low_bits + column : low_bits * column;
    const int word = e.column / BLOCK * bits + bit / 32;
    return (bit_field){
        .word = (uint32_t *)e.panel + word * cache->panel + e.lane,
        .mask = part == TOP_BIT ? 1 : (1u << low_bits) - 1,
        .shift = bit % 32,
    };
}

static uint32_t get_field(bit_field f) { return *f.word >> f.shift & f.mask; }

static void set_field(bit_field f, uint32_t value) {
    *f.word = (*f.word & ~(f.mask << f.shift)) | (value & f.mask) << f.shift;
}

void read_head(const kv_cache *cache, const kv_layout *layout, kv_location at, int head,
               float *out) {
    const int type = layout->type;
    const int bits = KV_BITS[type];
    for (int d = 0; d < cache->head_dim; d++) {
        const element e = element_of(cache, layout, at, head, d);
        if (!is_quantized_kv(type)) {
            out[d] = type == LB_KV_F32 ? *float_at(cache, e) : from_half(*half_at(cache, e));
            continue;
        }
        uint32_t code = get_field(field_of(cache, type, e, LOW_BITS));
        if (bits % 2) code |= get_field(field_of(cache, type, e, TOP_BIT)) << (bits - 1);
        out[d] = from_half(*scale_at(cache, layout, at, head, d)) * kv_level(type, (int)code);
    }
    unrotate_for(type, out, cache->head_dim);
}

enum { TILE = 8 }; /* halves in the smallest vector of any CPU */

typedef half tile_row __attribute__((vector_size(TILE * sizeof(half))));

/* Interleaves a tile's upper rows with its lower ones. Three such shuffles transpose it. */
INLINE void shuffle_tile(tile_row *out, const tile_row *x) {
    for (int i = 0; i < TILE / 2; i++) {
        const tile_row a = x[i];
        const tile_row b = x[i + TILE / 2];
        out[2 * i] = (tile_row){a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]};
        out[2 * i + 1] = (tile_row){a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
    }
}

void transpose_square(half *restrict out, const half *restrict x, int size) {
    for (int row = 0; row < size; row += TILE)
        for (int column = 0; column < size; column += TILE) {
            tile_row a[TILE], b[TILE];
            for (int i = 0; i < TILE; i++) memcpy(&a[i], x + (row + i) * size + column, sizeof *a);
            shuffle_tile(b, a);
            shuffle_tile(a, b);
            shuffle_tile(b, a);
            for (int i = 0; i < TILE; i++)
                memcpy(out + (column + i) * size + row, &b[i], sizeof *b);
        }
}

static void write_quantized(const kv_cache *cache, const kv_layout *layout, kv_location at,
                            int head, const float *x) {
    const int type = layout->type;
    const int bits = KV_BITS[type];
    float rotated[MAX_HEAD_DIM];
    memcpy(rotated, x, (size_t)cache->head_dim * sizeof(float));
    rotate_for(type, rotated, cache->head_dim);
    for (int start = 0; start < cache->head_dim; start += BLOCK) {
        uint8_t codes[BLOCK];
        *scale_at(cache, layout, at, head, start) = kv_quantize(type, rotated + start, codes);
        for (int i = 0; i < BLOCK; i++) {
            const element e = element_of(cache, layout, at, head, start + i);
            const uint32_t code = codes[i];
            set_field(field_of(cache, type, e, LOW_BITS), code);
            if (bits % 2) set_field(field_of(cache, type, e, TOP_BIT), code >> (bits - 1));
        }
    }
}

static void write_head(const op_call *ctx, const kv_layout *layout, kv_location at, int head,
                       const float *x) {
    const kv_cache *cache = ctx->cache;
    const int head_dim = cache->head_dim;
    const int panel = cache->panel;
    if (is_quantized_kv(layout->type)) {
        write_quantized(cache, layout, at, head, x);
    } else if (layout->type == LB_KV_F32) {
        for (int d = 0; d < head_dim; d++)
            *float_at(cache, element_of(cache, layout, at, head, d)) = x[d];
    } else if (layout == &cache->keys) {
        half halves[MAX_HEAD_DIM];
        half *key = half_at(cache, element_of(cache, layout, at, head, 0));
        ctx->kernels->to_halves(halves, x, head_dim);
        for (int d = 0; d < head_dim; d++) key[d * panel] = halves[d];
    } else {
        for (int d = 0; d < head_dim; d += panel) {
            half *value = half_at(cache, element_of(cache, layout, at, head, d));
            ctx->kernels->to_halves(value, x + d, imin(panel, head_dim - d));
        }
    }
}

/* Threads share out heads and not rows, because neighbouring rows share cache lines, and even
 * words. */
static void store_heads(void *data, int begin, int end, int worker) {
    (void)worker;
    const op_call *ctx = data;
    const kv_cache *cache = ctx->cache;
    for (int head = begin; head < end; head++)
        for (int row = 0; row < ctx->rows; row++) {
            const int position = ctx->step->rows[row].position;
            const kv_location at = location_seen_by(&cache->paging, ctx->step, row, position);
            const int first = head * cache->head_dim;
            write_head(ctx, &cache->keys, at, head, row_of(ctx->in[0], row) + first);
            if (cache->is_latent) continue;
            write_head(ctx, &cache->values, at, head, row_of(ctx->in[1], row) + first);
        }
}

static void store_kv(op_call *ctx) {
    pool_for(ctx->pool, ctx->cache->n_kv_heads, store_heads, ctx);
}

const cpu_op STORE_KV_OP = {store_kv, NULL};
