/* Where a row finds the keys and values of its past. */
#pragma once

#include <assert.h>

#include "core/backend.h"

static_assert((int)LB_MAX_DRAFTS <= (int)LB_PAGE_TOKENS, "the drafts share one page");

typedef struct {
    int window, first;
    int ring_pages; /* of each slot, if there is a window */
    int draft_page; /* one past the sequences' pages */
} kv_paging;

typedef struct {
    int page, offset;
} kv_slot;

static inline kv_paging paging_for(const lb_program_spec *program, lb_cache_spec cache) {
    const int ring = ring_pages(program, cache.window);
    const kv_paging paging = {cache.window, cache.first, ring,
                              cache.window ? program->slots * ring : program->pages};
    return paging;
}

INLINE kv_slot paged_slot(const kv_paging *c, const lb_sequence *sequence, int position) {
    const int index = position / LB_PAGE_TOKENS;
    const kv_slot slot = {c->window ? sequence->slot * c->ring_pages + index % c->ring_pages
                                    : sequence->pages[index],
                          position % LB_PAGE_TOKENS};
    return slot;
}

/* Where `row` finds a position of its past, its own included. */
INLINE kv_slot slot_seen_by(const kv_paging *c, const step_plan *s, int row, int position) {
    if (position < s->places[row].paged) return paged_slot(c, sequence_of(s, row), position);
    while (s->rows[row].position > position) row = s->rows[row].parent;
    const kv_slot slot = {c->draft_page, s->places[row].draft_slot};
    return slot;
}

INLINE int first_seen(const kv_paging *c, const step_plan *s, int row) {
    const int end = s->rows[row].position + 1, own = sequence_of(s, row)->window;
    return imax(c->first, imax(c->window ? end - c->window : 0, own ? end - own : 0));
}

/* The row whose past `row` attends to. */
INLINE int viewer_of(const lb_op *op, const step_plan *s, int row) {
    while (op->flags & LB_NON_CAUSAL && row + 1 < s->row_count &&
           s->rows[row + 1].sequence == s->rows[row].sequence)
        row++;
    return row;
}

/* For LB_RANK_BLOCKS. No draft lies in these, so a draft ranks them as a plain row would. */
INLINE int competing_blocks(int position) { return imax(0, position / LB_BLOCK_TOKENS - 1); }

/* From this block on, a row sees all. */
INLINE int end_of_far_blocks(const lb_sequence *sequence, int position) {
    const int own = position / LB_BLOCK_TOKENS;
    const int last = (imax(1, sequence->prompt_length) - 1) / LB_BLOCK_TOKENS;
    return own > last - LB_DENSE_BLOCKS ? 0 : own + 1 - LB_NEAR_BLOCKS;
}
