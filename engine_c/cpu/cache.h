/* How keys and values lie in memory. A page holds each head's keys, then its values, both as F16
 * panels, so that attention is two ordinary products. A key's lane is its position, and a value's
 * lane is its dimension. */
#pragma once

#include "core/backend.h"
#include "core/half.h"

typedef struct {
    half *data;
    int heads, head_dim, panel;
    int padded_dim; /* head_dim in whole panels */
    int draft_page; /* one past the sequences' pages */
} kv_cache;

typedef struct {
    int page, offset;
} kv_slot;

_Static_assert((int)LB_MAX_DRAFTS <= (int)LB_PAGE_TOKENS, "the drafts share one page");

/* In halves. */
static inline size_t head_size(const kv_cache *c) {
    return (size_t)(c->head_dim + c->padded_dim) * LB_PAGE_TOKENS;
}

static inline half *head_in_page(const kv_cache *c, int page, int head) {
    return c->data + ((size_t)page * (size_t)c->heads + (size_t)head) * head_size(c);
}

/* Keys: [offset / panel][dimension][offset % panel]. */
static inline half *key_at(const kv_cache *c, kv_slot slot, int head, int dimension) {
    const int lane = slot.offset & (c->panel - 1);
    return head_in_page(c, slot.page, head) + (slot.offset - lane) * c->head_dim +
           dimension * c->panel + lane;
}

/* Values: [dimension / panel][offset][dimension % panel]. */
static inline half *value_at(const kv_cache *c, kv_slot slot, int head, int dimension) {
    const int lane = dimension & (c->panel - 1);
    return head_in_page(c, slot.page, head) + (c->head_dim + dimension - lane) * LB_PAGE_TOKENS +
           slot.offset * c->panel + lane;
}

static inline kv_slot paged_slot(const lb_sequence *sequence, int position) {
    return (kv_slot){sequence->pages[position / LB_PAGE_TOKENS], position % LB_PAGE_TOKENS};
}

/* Where `row` finds a position of its past, its own included. */
static inline kv_slot slot_seen_by(const kv_cache *c, const step_plan *s, int row, int position) {
    if (position < s->places[row].paged) return paged_slot(sequence_of(s, row), position);
    while (s->rows[row].position > position) row = s->rows[row].parent;
    return (kv_slot){c->draft_page, s->places[row].draft_slot};
}

void copy_slot(const kv_cache *cache, kv_slot to, kv_slot from);
