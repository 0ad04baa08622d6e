/* Brings offloaded experts to the device as a step needs them. Matmuls read only the cache, which
 * is laid out as resident experts are, so the bits cannot depend on where an expert was. */
#pragma once

#include <deque>
#include <map>
#include <vector>

#include "cuda/offload/pool.cuh"

struct Program;

/* Where an op's matmuls find its experts. */
struct ExpertSource {
    const lb_op &op;    /* whose weights hold them */
    const int *slot_of; /* by expert; null if they lie in order */
};

class ExpertCache {
  public:
    void open(Program &program, lb_program &counted_in);

    /* The host copies the experts that are not pinned, so such a step cannot be a CUDA graph. */
    bool needs_host(const step_plan &plan) const;

    /* Launches what brings the experts that the op's rows have chosen. */
    ExpertSource bring(Call &ctx);

    /* Makes the GPU's later work wait for the experts that are being fetched ahead. */
    void await_prefetch(const Gpu &gpu);

    void start_stats_download(const Gpu &gpu) const;
    void publish_stats() const;

    void read_counts(const Gpu &gpu, float *counts) const;
    void write_counts(Program &program, const float *counts);

  private:
    struct Pool {
        int experts;
        Memory memory;
        lb_tensor stacks[LB_OPERANDS];
        lb_op op; /* has the stacks for its weights */
        PoolTables tables;
        Fetch *fetches, *prefetches;
    };

    struct Layer {
        const lb_op *op;
        const Pool *pool;
        ExpertRange range;
        bool is_pinned;

        Transfer transfer() const { return {*op, pool->op}; }
    };

    void add_pool(Program &program, lb_program &counted_in, const lb_op &owner);
    void add_layers(Program &program, const lb_op &owner, const Pool &pool);
    Placement placement_of(const Layer &layer, Fetch *fetches) const;
    void reset_stats(const Gpu &gpu) const;
    void fetch(Call &ctx, const Layer &layer) const;
    void prefetch_next(Call &ctx, const Layer &current);

    std::deque<Pool> pools;
    std::map<const lb_op *, Layer> layers; /* by each op that runs one */
    lb_expert_stats *stats_on_device = nullptr, *published_stats = nullptr;
    PinnedMemory stats_on_host;
    Stream prefetch_stream;
    Event placed, prefetched;
    bool is_prefetching = false;
};
