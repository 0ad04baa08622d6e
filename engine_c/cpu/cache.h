/* How keys and values lie in memory. A page holds each head's keys, then its values, both as
 * panels, so that attention is two ordinary products. For keys, a lane is a position and a line is
 * a dimension; for values it is the other way round.
 *
 * An F16 panel is its lines in order. In a quantised one, a lane packs the codes of 32 lines into
 * as many words as a code has bits; an odd top bit has the last word to itself. The scales follow
 * the panels, as [dimension / 32][position]. */
#pragma once

#include "core/backend.h"
#include "core/kv_formats.h"

typedef struct {
    int type;
    size_t start, panel_bytes, scales; /* within a head */
} kv_side;

typedef struct {
    uint8_t *data;
    int heads, head_dim, panel, window, first;
    int padded_dim; /* head_dim in whole panels */
    int ring_pages; /* of each slot, if there is a window */
    int draft_page; /* one past the sequences' pages */
    kv_side keys, values;
    size_t head_bytes;
} kv_cache;

typedef struct {
    int page, offset;
} kv_slot;

_Static_assert((int)LB_MAX_DRAFTS <= (int)LB_PAGE_TOKENS, "the drafts share one page");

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

static inline kv_slot paged_slot(const kv_cache *c, const lb_sequence *sequence, int position) {
    const int index = position / LB_PAGE_TOKENS;
    return (kv_slot){c->window ? sequence->slot * c->ring_pages + index % c->ring_pages
                               : sequence->pages[index],
                     position % LB_PAGE_TOKENS};
}

/* Where `row` finds a position of its past, its own included. */
static inline kv_slot slot_seen_by(const kv_cache *c, const step_plan *s, int row, int position) {
    if (position < s->places[row].paged) return paged_slot(c, sequence_of(s, row), position);
    while (s->rows[row].position > position) row = s->rows[row].parent;
    return (kv_slot){c->draft_page, s->places[row].draft_slot};
}

static inline int first_seen(const kv_cache *c, const step_plan *s, int row) {
    const int end = s->rows[row].position + 1, own = sequence_of(s, row)->window;
    return imax(c->first, imax(c->window ? end - c->window : 0, own ? end - own : 0));
}

/* The row whose past `row` attends to. */
static inline int viewer_of(const lb_op *op, const step_plan *s, int row) {
    while (op->flags & LB_WHOLE_BLOCK && row + 1 < s->row_count &&
           s->rows[row + 1].sequence == s->rows[row].sequence)
        row++;
    return row;
}
