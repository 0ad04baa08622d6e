/* Who does what in attention. A query's past is cut into spans at fixed positions. Each span gives
 * a partial result, and these are folded in order: by the block that made them if a step has rows
 * enough to fill the GPU, or else afterwards, so that spans can run side by side. The bits are the
 * same.
 *
 * A tensor core's sum depends on which column a key takes, so a tree cannot be a mask over drafts
 * that lie side by side. In the spans that hold drafts, each row gathers its own path instead. */
#pragma once

#include "cuda/step.cuh"

extern "C" {
#include "core/paging.h"
}

constexpr int QUERIES = 32; /* that share one reading of keys and values */

/* Spans double in length at each power of two from 16K on, or a long context would have more bytes
 * of partial results than of keys. */
constexpr int SPAN = 256, SPANS_AN_OCTAVE = 32;

INLINE int span_of(int position) {
    int octave = 0;
    while (position >> octave >= 2 * SPANS_AN_OCTAVE * SPAN) octave++;
    return octave * SPANS_AN_OCTAVE + (position >> octave) / SPAN;
}

INLINE int span_start(int span) {
    const int octave = imax(0, span / SPANS_AN_OCTAVE - 1);
    return (span - octave * SPANS_AN_OCTAVE) * SPAN << octave;
}

/* What attention ops must have in common to share a schedule. */
struct Sight {
    const lb_op *op;
    kv_paging paging;
    int group; /* query heads for each KV head */
};

/* What a row sees, and where its partial results go. */
struct View {
    int first, shared_end, end; /* from `shared_end` on, it goes alone */
    int first_slot, slots;
    int last_folded; /* the spans up to this one share the first slot */
};

/* For each KV head. Queries are numbered row * group + head in the group. */
struct Task {
    int first_query, count;
    int first, end; /* positions */
    int path;       /* the row whose drafts it gathers, or LB_NONE */
};

struct Schedule {
    const View *views; /* by row */
    const Task *tasks;
    int task_count;
};

int partial_slots(const lb_program_spec &spec);
size_t schedule_bytes(const lb_program_spec &spec, const Sight &sight);

/* `starts` are the first rows of the sequences, and then the number of rows. */
Schedule schedule_for(Arena &arena, const lb_program_spec &spec, const Sight &sight,
                      const step_plan &s, const std::vector<int> &starts);
