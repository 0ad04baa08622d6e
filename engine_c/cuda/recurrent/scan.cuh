/* The order in which a recurrence visits a sequence's rows: each once, depth first. */
#pragma once

#include "cuda/arena.cuh"

/* Where the tree forks, the first child saves its parent's state and the others restore it. The
 * largest subtree goes last and needs it no more, so each further level halves the drafts. */
constexpr int FORK_LEVELS = 6;
static_assert(LB_MAX_DRAFTS <= 1 << FORK_LEVELS);

struct ScanMoves {
    int8_t fork_level; /* LB_NONE for an only child */
    bool is_first_child;
    bool is_last_plain; /* The state after it is the one to store. */
};

struct ScanRow {
    int lineage[MAX_TAPS]; /* the row, its parent and so on, and LB_NONE before the step */
    int position, draft_index;
    ScanMoves moves;
};

/* It repeats what kernels need of the sequence, as each dependent load would cost them a miss. */
struct Scan {
    const ScanRow *scan_rows;
    int first_row, length;
    int plain_rows;  /* These come first among the step's rows, and the drafts follow. */
    int first_draft; /* the draft index of the first of those */
    int first_position, last_position;
    int slot;
    int shallow_end; /* From this scan row on, each lineage lies within the step. */
};

static_assert(sizeof(Scan) <= CUDA_SCAN_BYTES && sizeof(ScanRow) <= CUDA_SCAN_ROW_BYTES);

Scan plan_scan(Arena &arena, const step_plan &plan, int first, int end);
