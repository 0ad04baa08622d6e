/* Cuts a step into micro-batches, which give the bits of the whole if they are run in order. */
#pragma once

#include "core/backend.h"

typedef struct {
    step_plan steps[MAX_MICRO_BATCHES];
    int count;
    lb_row *rows; /* [max_rows] for all the steps, each with its own numbering */
    int *outputs; /* [max_outputs] likewise */
} micro_batches;

/* Returns where the tail of the first pass starts, which computes only the output rows. It runs
 * once, after all micro-batches. Returns NULL if the ops before it must see a whole step. */
const lb_op *tail_of(const lb_program *program);

/* A step that is too small for two micro-batches of `least_rows` becomes one. */
void cut_step(micro_batches *cut, const step_plan *step, int least_rows);
