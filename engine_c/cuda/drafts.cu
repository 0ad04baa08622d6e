/* Keeps the inputs of draft rows, so that a commit can run an op on them again. */
#include "cuda/call.cuh"

void save_or_restore_drafts(Call &c) {
    if (!c.step.has_drafts && !c.step.draft_indices) return;
    const Rows saved = c.program.saved_inputs[&c.op - c.program.spec.ops];
    const Rows first = c.in[0];
    const Rows second = c.in[1];
    const Rows third = c.in[2];
    const row_place *places = c.step.plan.places;
    const int *committed = c.step.draft_indices;
    c.each_value(saved.width, [=] __device__(int row, int i) {
        const int in_second = i - first.width;
        const int in_third = in_second - second.width;
        float *live;
        if (in_second < 0) live = first[row] + i;
        else if (in_third < 0) live = second[row] + in_second;
        else live = third[row] + in_third;

        if (committed) *live = saved[committed[row]][i];
        else if (places[row].draft_index != LB_NONE) saved[places[row].draft_index][i] = *live;
    });
}
