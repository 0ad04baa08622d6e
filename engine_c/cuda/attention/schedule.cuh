/* Who does what in attention. The order of a row's sum depends on its position alone:
 *
 * - Its last LB_MAX_DRAFTS positions, from the start of their slice, are its tail.
 * - The rest is cut into KV splits at fixed positions, and the splits are grouped in sections.
 * - The splits of a section are merged in order, then the sections, and then the tail.
 *
 * A task takes a piece, which is a whole section or one split, and leaves a partial result for each
 * of its queries. So the schedule may cut any section to fill the GPU, and the bits stay the same.
 *
 * A tensor core's sum depends on which column a key takes, so a tree cannot be a mask over drafts
 * that lie side by side. All drafts lie in tails, where each branch gathers its own path. */
#pragma once

#include <vector>

#include "cuda/arena.cuh"
#include "cuda/attention/tiling.cuh"

constexpr int ATTENTION_CANDIDATES = std::size(ATTENTION_KNOB); /* of LB_KNOB_ATTENTION */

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

/* Returns the first split of the next section. */
INLINE int section_end(int split) {
    return (split / CUDA_SECTION_SPLITS + 1) * CUDA_SECTION_SPLITS;
}

/* Numbers the pieces. Sections are whole before the split `cut_from`, and cut from there on. */
INLINE int piece_of(int split, int cut_from) {
    return imin(split, cut_from) / CUDA_SECTION_SPLITS + imax(0, split - cut_from);
}

/* What attention ops must have in common to share a schedule. */
struct ScheduleKey {
    const lb_op *op;
    kv_paging paging;
    int group; /* query heads for each KV head */
};

/* What a row sees, and where its partial results go. That of its tail has the row's own index in
 * its round. */
struct RowRange {
    int first, tail, end; /* positions */
    int cut_from;
    int partial_offset; /* from a piece's number to its partial result */
};

/* A task runs once for each KV head. A query's number is row * group + its head in the group. */
struct alignas(16) AttentionTask {
    int first_query, count;
    int first, end; /* positions */
    int sequence;
    int path; /* for tails, the row whose past they share; else LB_NONE */
    Tiling tiling;
};

/* The tasks of one round of rows. */
struct Schedule {
    const RowRange *ranges; /* by row of the step */
    const AttentionTask *tasks;
    int task_count;
    const Schedule *next_round;
};

static_assert(sizeof(RowRange) <= CUDA_ROW_RANGE_BYTES && sizeof(AttentionTask) <= CUDA_TASK_BYTES);

/* Returns a round's first row. */
inline int round_start(int round, int rounds, int rows) { return rows * round / rounds; }

/* `starts` are the first rows of the sequences, and then the number of rows. */
Schedule schedule_for(const Gpu &gpu, Arena &arena, const lb_program_spec &spec,
                      const ScheduleKey &key, const step_plan &step,
                      const std::vector<int> &starts);
