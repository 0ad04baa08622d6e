/* Works out where a row finds the keys and values of its past. */
#pragma once

#include <assert.h>

#include "core/backend.h"

static_assert((int)LB_MAX_DRAFTS <= (int)LB_PAGE_TOKENS, "the drafts share one page");

typedef struct {
    int window, first; /* as in lb_cache_spec */
    int ring_pages;    /* of each state slot, if there is a sliding window */
    int draft_page;    /* one past the sequences' pages */
} kv_paging;

/* This is the place of one position in a KV cache. */
typedef struct {
    int page, offset;
} kv_location;

static inline kv_paging paging_for(const lb_program_spec *program, lb_cache_spec cache) {
    const int ring = ring_pages(program, cache.window);
    const int pages = cache.window ? program->slots * ring : program->pages;
    const kv_paging paging = {cache.window, cache.first, ring, pages};
    return paging;
}

INLINE kv_location paged_location(const kv_paging *c, const lb_sequence *sequence, int position) {
    const int index = position / LB_PAGE_TOKENS;
    const int page =
        c->window ? sequence->slot * c->ring_pages + index % c->ring_pages : sequence->pages[index];
    const kv_location location = {page, position % LB_PAGE_TOKENS};
    return location;
}

/* Returns where `row` finds a position of its past, its own included. */
INLINE kv_location location_seen_by(const kv_paging *c, const step_plan *s, int row, int position) {
    if (position < s->places[row].paged) return paged_location(c, sequence_of(s, row), position);
    while (s->rows[row].position > position) row = s->rows[row].parent;
    const kv_location location = {c->draft_page, s->places[row].draft_index};
    return location;
}

/* Returns the first position that `row` attends to. */
INLINE int first_visible_position(const kv_paging *c, const step_plan *s, int row) {
    const int end = s->rows[row].position + 1;
    const int sequence_window = sequence_of(s, row)->window;
    int first = c->first;
    if (c->window) first = imax(first, end - c->window);
    if (sequence_window) first = imax(first, end - sequence_window);
    return first;
}

/* Returns the last row that `row` attends to, which in causal attention is itself. */
INLINE int last_visible_row_of(const lb_op *op, const step_plan *s, int row) {
    if (op->flags & LB_NON_CAUSAL) return row + s->places[row].rest_of_sequence;
    if (op->flags & LB_WHOLE_IMAGES) return row + s->places[row].rest_of_image;
    return row;
}

/* Returns how many blocks LB_RANK_BLOCKS compares for a position. No draft row lies in them, so a
 * draft row ranks them as a plain row would. */
INLINE int competing_blocks(int position) { return imax(0, position / LB_BLOCK_TOKENS - 1); }

/* Returns the block from which on a row sees every position. */
INLINE int end_of_far_blocks(const lb_sequence *sequence, int position) {
    const int own = position / LB_BLOCK_TOKENS;
    const int last = (imax(1, sequence->prompt_length) - 1) / LB_BLOCK_TOKENS;
    return own > last - LB_DENSE_BLOCKS ? 0 : own + 1 - LB_NEAR_BLOCKS;
}
