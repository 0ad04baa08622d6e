/* The expert cache's part on the device, and the kernels that keep it. */
#pragma once

#include "cuda/device.cuh"

struct Call;

/* An expert, by its number in its layer, that is to be copied to a slot. LB_NONE ends a list. */
struct Fetch {
    int expert, slot;
};

/* The experts of a pool's layers are numbered through. */
struct PoolTables {
    int slots;
    int *filled;    /* Slots are first taken in order. This is how many have been. */
    float *counts;  /* by expert: its uses a token, as a moving average */
    int *slot_of;   /* by expert, or LB_NONE */
    int *expert_in; /* by slot */
};

struct ExpertRange {
    int first, count;

    DEVICE bool has(int expert) const { return in_range(expert - first, count); }
};

/* One layer's claim on its pool. A placement gives its wanted experts slots, and lists those that
 * must be fetched. It takes the slots of the least used experts. */
struct Placement {
    PoolTables pool;
    ExpertRange layer;
    Fetch *fetches;
    lb_expert_stats *stats;
    size_t expert_bytes;
};

/* Counts the experts that the op's rows chose, and places them all. */
void place_chosen(Call &ctx, const Placement &placement, bool counts_hits);

/* Which experts to place before any row has chosen them, and which may make way. */
struct Forecast {
    float wants_above, evicts_up_to; /* by their counts */
    ExpertRange busy;                /* These stay, as matmuls may still be reading them. */
};

/* Places as many of the forecast's experts as it can find slots for. */
void place_likely(Call &ctx, const Placement &placement, Forecast forecast);

/* An expert has up to three parts in each of its matrices: tiles, row scales and biases. Each lies
 * in an array by expert, and is copied to an array by slot. */
struct Transfer {
    struct Part {
        const uint4 *from;
        uint4 *to;
        size_t vectors; /* of one expert */
    } parts[9];
    int part_count = 0;

    /* `pool` is an op whose weights are a pool's. */
    Transfer(const lb_op &layer, const lb_op &pool);

    size_t expert_bytes() const;

    /* Copies the listed experts before the op's next launch. */
    void fetch(Call &ctx, const Fetch *fetches) const;

    /* Copies them on another stream, with few enough blocks to leave the GPU to other work. */
    void fetch_aside(const Gpu &gpu, cudaStream_t stream, const Fetch *fetches) const;

    /* No kernel can read memory that is not pinned, so the host waits for the list, and copies. */
    void fetch_unpinned(const Gpu &gpu, const Fetch *fetches, int experts) const;
};
