/* How keys and values lie in memory. A page holds each head's keys, then its values, both as
 * panels, so that attention is two ordinary products. For keys, a lane is a position and a line is
 * a dimension; for values it is the other way round.
 *
 * An F16 panel is its lines in order. In a quantised one, a lane packs the codes of 32 lines into
 * as many words as a code has bits; an odd top bit has the last word to itself. The scales follow
 * the panels, as [dimension / 32][position]. */
#pragma once

#include "core/kv_formats.h"
#include "core/paging.h"

typedef struct {
    int type;
    size_t start, panel_bytes, scales; /* within a head */
} kv_side;

typedef struct {
    uint8_t *data;
    kv_paging paging;
    int heads, head_dim, panel;
    int padded_dim; /* head_dim in whole panels */
    kv_side keys, values;
    size_t head_bytes;
} kv_cache;

/* All but its memory. */
kv_cache cache_for(const lb_program_spec *spec, int index, int panel);

/* Decodes one head's key or value. */
void read_head(const kv_cache *cache, const kv_side *side, kv_slot slot, int head, float *out);

static inline uint8_t *head_in_page(const kv_cache *c, int page, int head) {
    return c->data + ((size_t)page * (size_t)c->heads + (size_t)head) * c->head_bytes;
}

static inline uint8_t *panel_of(const kv_cache *c, const kv_side *side, int page, int head,
                                int panel) {
    return head_in_page(c, page, head) + side->start + (size_t)panel * side->panel_bytes;
}

static inline half *scales_of(const kv_cache *c, const kv_side *side, int page, int head) {
    return (half *)(head_in_page(c, page, head) + side->scales);
}
