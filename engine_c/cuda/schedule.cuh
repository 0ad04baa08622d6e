/* Who does what in attention. A query's context is cut into KV splits at fixed positions. Each
 * split gives a partial result, and these are merged in order: by the block that made them if a
 * step has rows enough to fill the GPU, or else afterwards, so that splits can run side by side.
 * The bits are the same.
 *
 * A tensor core's sum depends on which column a key takes, so a tree cannot be a mask over drafts
 * that lie side by side. In the splits that hold drafts, each row gathers its own path instead. */
#pragma once

#include <vector>

#include "cuda/arena.cuh"

extern "C" {
#include "core/paging.h"
}

constexpr int ATTENTION_CANDIDATES = 1; /* of LB_KNOB_ATTENTION */

/* Splits double in length at each power of two from 16K on, or a long context would have more bytes
 * of partial results than of keys. */
INLINE int split_of(int position) {
    int octave = 0;
    while (position >> octave >= 2 * CUDA_SPLITS_PER_OCTAVE * CUDA_KV_SPLIT) octave++;
    return octave * CUDA_SPLITS_PER_OCTAVE + (position >> octave) / CUDA_KV_SPLIT;
}

INLINE int split_start(int split) {
    const int octave = imax(0, split / CUDA_SPLITS_PER_OCTAVE - 1);
    return (split - octave * CUDA_SPLITS_PER_OCTAVE) * CUDA_KV_SPLIT << octave;
}

/* What attention ops must have in common to share a schedule. */
struct ScheduleKey {
    const lb_op *op;
    kv_paging paging;
    int group; /* query heads for each KV head */
};

/* What a row sees, and where its partial results go. */
struct RowRange {
    int first, shared_end, end; /* From `shared_end` on, the row has tasks of its own. */
    int first_partial, partials;
    int last_merged; /* The splits up to this one are merged into the first partial result. */
};

/* A task runs once for each KV head. A query's number is row * group + its head in the group. */
struct AttentionTask {
    int first_query, count;
    int first, end; /* positions */
    int path;       /* the row whose drafts it gathers, or LB_NONE */
};

struct Schedule {
    const RowRange *views; /* by row */
    const AttentionTask *tasks;
    int task_count;
};

static_assert(sizeof(RowRange) <= CUDA_ROW_RANGE_BYTES && sizeof(AttentionTask) <= CUDA_TASK_BYTES);

/* `starts` are the first rows of the sequences, and then the number of rows. */
Schedule schedule_for(const Gpu &gpu, Arena &arena, const lb_program_spec &spec,
                      const ScheduleKey &key, const step_plan &step,
                      const std::vector<int> &starts);
