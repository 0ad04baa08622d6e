/* The order in which a recurrence visits a sequence's rows. */
#pragma once

#include "cuda/arena.cuh"

/* A state on chip has no room for a tree, so a recurrence runs from the last plain row to each
 * leaf in turn. */
struct ScanRow {
    int row;
    bool is_plain;
    bool from_committed; /* its parent is no draft row, so it starts from the last plain state */
    bool from_zero;      /* it is at position 0, so it starts from zeros */
};

struct Scan {
    const ScanRow *scan_rows;
    int length;
    int plain_end; /* the position after the sequence's last plain row, or 0 */
    int last_position;
};

static_assert(sizeof(Scan) <= CUDA_SCAN_BYTES && sizeof(ScanRow) <= CUDA_SCAN_ROW_BYTES);

/* Orders a sequence's rows for a recurrence: the plain rows, then the path to each draft leaf. */
Scan plan_scan(Arena &arena, const step_plan &plan, int first, int end);
