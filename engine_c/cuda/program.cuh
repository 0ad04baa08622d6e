/* A program on the GPU: layout.cu lays out its memory, and run.cu walks its ops. */
#pragma once

#include <map>
#include <tuple>

#include "cuda/cache.cuh"
#include "cuda/inputs.cuh"
#include "cuda/schedule.cuh"

/* Memory whose size is learnt by rehearsing the largest step. */
struct Scratch {
    size_t bytes = 0;
    Memory memory;
};

struct Region {
    Memory memory;
    int unit;          /* LB_PAGE, LB_SLOT or LB_NONE */
    size_t unit_bytes; /* the part of each page or slot that lies here */
};

/* Ops, then rows, outputs, sequences, whether there are drafts, and whether it is a commit. */
using StepShape = std::tuple<const lb_op *, const lb_op *, int, int, int, bool, bool>;

struct Program {
    Program(Gpu &device, const lb_program &program);

    Gpu &gpu;
    const lb_program_spec &spec;
    std::vector<Region> regions;
    std::vector<Rows> buffers;
    std::vector<Rows> states; /* a row for each slot */
    std::vector<Rows> logs; /* by op: the inputs of draft rows, side by side, for a later commit */
    std::vector<Cache> caches;
    std::vector<Sight> sights;
    std::vector<int> sight_of; /* by op */
    Scratch scratch, encodings[FORMS];
    Arena arena;
    Memory picks;
    PinnedMemory landed_picks;
    std::map<StepShape, Owned<cudaGraphExec_t, cudaGraphExecDestroy>> graphs;
    int moves_seen = 0;

    size_t unit_bytes(int unit) const;
    void copy(int unit, int to, int from, uint8_t *host);

    void rehearse(const pass &p);
    void run(const step_plan &s);
    std::vector<lb_launch> profile(const step_plan &s);
    void resample(const step_plan &s, int output);
    void commit(const step_plan &s, const int *draft_slots);

  private:
    template <class T> T *reserve(size_t bytes, int unit = LB_NONE, size_t unit_bytes = 0);
    void prepare(const lb_op &op);
    void launch(const Step &step);
    void fetch_picks(const step_plan &s);
};
