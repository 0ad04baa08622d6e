/* A program on the GPU: layout.cu lays out its memory, and run.cu runs its steps. */
#pragma once

#include "cuda/attention/cache.cuh"
#include "cuda/graphs.cuh"
#include "cuda/matmul/inputs.cuh"
#include "cuda/offload/expert_cache.cuh"

extern "C" {
#include "core/cuda_sizes.h"
}

/* Ops run one at a time, so they all use the same scratch memory. */
struct Scratch {
    uint8_t *memory = nullptr;
    size_t bytes = 0;
    size_t peak = 0; /* the most that any op has claimed */
};

struct Region {
    Memory memory;
    region_size size;
};

struct Program {
    Program(Gpu &device, lb_program &program);

    Gpu &gpu;
    const lb_program &owner;
    const lb_program_spec &spec;
    std::vector<Region> regions;
    std::vector<Rows> buffers;
    std::vector<Rows> states;     /* a row for each state slot */
    std::vector<Rows> draft_logs; /* by op: a row for each draft, which a commit reads */
    std::vector<KvCache> caches;
    std::vector<ScheduleKey> schedule_keys;
    std::vector<int> schedule_of; /* by op */
    Scratch scratch, encodings[FORMS];
    int *counters; /* CUDA_COUNTERS of them, for is_last_to_arrive */
    Arena arena;
    lb_sampled_token *sampled;
    PinnedMemory sampled_on_host;
    ExpertCache experts;
    GraphCache graphs;
    Event marks[MAX_MICRO_BATCHES]; /* that the next stage of a pipeline waits for */

    /* Returns a new region, which is added to the program's memory. */
    template <class T> T *reserve(lb_program &program, region_size size) {
        return (T *)reserve_bytes(program, size);
    }

    void copy(int unit, int to, int from, uint8_t *host);
    void submit(const step_plan &plan);
    void wait(const step_plan &plan);
    std::vector<lb_launch> profile(const step_plan &plan);
    void resample(const step_plan &plan, int output);
    void commit(const step_plan &plan, const int *draft_indices);
    cudaEvent_t mark(int micro_batch);

  private:
    uint8_t *reserve_bytes(lb_program &program, region_size size);
    void reserve_cache(lb_program &program, int index);
    void reserve_scratch(lb_program &program);
    void assign_schedule(const lb_op &op);
    void dry_run(const pass &p);
    void start_download(const step_plan &plan);
};
