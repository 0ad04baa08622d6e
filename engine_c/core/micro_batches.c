#include "core/micro_batches.h"

#include <limits.h>

static bool depends_on_step(const lb_op *op) {
    return op->flags & LB_NON_CAUSAL || op->kind == LB_DYNAMIC_CONV || op->kind == LB_READ_STATE;
}

static bool is_of_tail(const lb_program *program, const lb_op *op) {
    return op->kind != LB_SELECT && is_selected(&program->spec, op);
}

const lb_op *tail_of(const lb_program *program) {
    const pass *p = &program->passes[0];
    const lb_op *tail = p->end_op;
    while (is_of_tail(program, tail - 1)) tail--; /* No pass can start with such an op. */
    for (const lb_op *op = p->first_op; op < tail; op++)
        if (depends_on_step(op) || is_of_tail(program, op)) return NULL;
    return tail;
}

/* Returns the first row from `row` on at which a micro-batch can start. A draft may branch off any
 * row of its sequence, so a sequence that has drafts stays together. So does a bidirectional
 * image. */
static int next_start(const step_plan *step, int row) {
    const row_place before = step->places[row - 1];
    const int end = row + before.rest_of_sequence;
    return step->rows[end - 1].flags & LB_ROW_DRAFT ? end : row + before.rest_of_image;
}

/* Leaves a micro-batch only the input vectors from its rows' first to their last. */
static void narrow_inputs(step_plan *step, lb_row *rows) {
    int first = INT_MAX;
    int end = 0;
    for (int i = 0; i < step->row_count; i++) {
        if (rows[i].input == LB_NONE) continue;
        first = imin(first, rows[i].input);
        end = imax(end, rows[i].input + 1);
    }
    first = imin(first, end);
    for (int i = 0; i < step->row_count; i++)
        if (rows[i].input != LB_NONE) rows[i].input -= first;
    step->inputs += (size_t)first * (size_t)step->input_width;
    step->input_count = end - first;
}

/* Drafts keep their indices, so that a commit finds them as if the step had been whole. */
static void add_micro_batch(micro_batches *cut, const step_plan *whole, int start, int end) {
    step_plan *step = &cut->steps[cut->count++];
    *step = *whole;
    step->is_piece = true;
    step->first_row = start;
    step->row_count = end - start;
    step->rows = cut->rows + start;
    step->places += start;
    for (int i = start; i < end; i++) {
        const int parent = whole->rows[i].parent;
        cut->rows[i] = whole->rows[i];
        cut->rows[i].parent = parent < start ? LB_NONE : parent - start;
    }

    step->output_count = 0;
    for (int i = 0; i < whole->output_count && whole->outputs[i] < end; i++) {
        if (whole->outputs[i] < start) {
            step->first_output++;
        } else {
            cut->outputs[i] = whole->outputs[i] - start;
            step->output_count++;
        }
    }
    step->outputs = cut->outputs + step->first_output;
    if (step->input_count) narrow_inputs(step, cut->rows + start);
}

/* The cuts fall on multiples of `least_rows`, so that a matmul's tiles are full. */
void cut_step(micro_batches *cut, const step_plan *step, int least_rows) {
    const int units = least_rows ? step->row_count / least_rows : 0;
    const int wanted = imin(units, MAX_MICRO_BATCHES);
    cut->count = 0;
    int start = 0;
    for (int i = 1; i < wanted; i++) {
        const int end = next_start(step, units * i / wanted * least_rows);
        if (end <= start || end == step->row_count) continue;
        add_micro_batch(cut, step, start, end);
        start = end;
    }
    if (start) add_micro_batch(cut, step, start, step->row_count);
    else cut->steps[cut->count++] = *step;
}
