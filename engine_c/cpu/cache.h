/* How keys and values lie in memory. A page holds each head's keys and then its values, both as
 * panels (see panels.h), so that attention is two ordinary matmuls. For keys, a lane is a position
 * and a column is a dimension; for values it is the other way round.
 *
 * A panel of floats is its columns in order. In a quantised one, a lane packs the codes of 32
 * columns into as many words as a code has bits; an odd top bit has the last word to itself. The
 * scales follow the panels, as [dimension / 32][position].
 *
 * A latent cache holds only the keys, which attention transposes into values as it reads them. */
#pragma once

#include "core/kv_formats.h"
#include "core/paging.h"

/* Where the keys, or the values, lie within one head's part of a page. */
typedef struct {
    int type;
    size_t codes_at, panel_bytes, scales_at;
} kv_layout;

typedef struct {
    uint8_t *data;
    kv_paging paging;
    int n_kv_heads, head_dim;
    int panel;                 /* lanes in a panel */
    int padded_dim;            /* head_dim, rounded up to whole panels */
    int value_dim, summed_dim; /* see kv_formats.h */
    bool is_latent;
    kv_layout keys, values; /* the same, if the cache is latent */
    size_t head_bytes;      /* of one head in one page */
} kv_cache;

/* Returns the layout of one of a program's caches. The caller allocates its `data`. */
kv_cache cache_for(const lb_program_spec *spec, int index, int panel);

/* Decodes one head's key or value. */
void read_head(const kv_cache *cache, const kv_layout *layout, kv_location at, int head,
               float *out);

/* Transposes `size` rows of as many halves. `size` is a multiple of 8. */
void transpose_square(half *restrict out, const half *restrict x, int size);

static inline uint8_t *head_in_page(const kv_cache *cache, int page, int head) {
    return cache->data +
           ((size_t)page * (size_t)cache->n_kv_heads + (size_t)head) * cache->head_bytes;
}

static inline uint8_t *panel_of(const kv_cache *cache, const kv_layout *layout, int page, int head,
                                int panel) {
    return head_in_page(cache, page, head) + layout->codes_at + (size_t)panel * layout->panel_bytes;
}

static inline half *scales_of(const kv_cache *cache, const kv_layout *layout, int page, int head) {
    return (half *)(head_in_page(cache, page, head) + layout->scales_at);
}
