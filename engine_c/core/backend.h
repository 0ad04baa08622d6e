/* The seam between the core, which validates, and a back end, which trusts what it is given. */
#pragma once

#include "core/common.h"

/* Bounds on every size in a program, so that no product of them overflows. */
enum { MAX_WIDTH = 1 << 22, MAX_ROWS = 1 << 16, MAX_CONTEXT = 1 << 24, MAX_HEAD_DIM = 1024 };
enum { MAX_COLUMNS = 1 << 18, MAX_PASSES = 8, MAX_TAPS = 8, EXPERT_ALIGNMENT = 32 };

/* Where a row's past lies: positions below `paged` in the sequence's pages, and the rest in the
 * draft slots of the row and its ancestors. */
typedef struct {
    int paged;
    int draft_slot; /* LB_NONE for a plain row */
} row_place;

/* A validated batch. */
typedef struct {
    const lb_row *rows;
    const lb_sequence *sequences;
    row_place *places; /* [row_count] */
    int *outputs;      /* [output_count] indices of rows */
    int row_count, output_count;
    lb_sampled_token *picks; /* [output_count] */
    const lb_op *first_op, *end_op;
} step_plan;

typedef struct backend {
    void (*close)(lb_device *);

    void *(*allocate)(lb_device *, size_t bytes); /* zeroed */
    void (*release)(lb_device *, void *memory, size_t bytes);
    void (*forget)(lb_device *, void *memory, size_t bytes); /* if NULL, tensors move instead */
    size_t (*tensor_bytes)(const lb_device *, const lb_shape *);
    bool (*upload)(lb_tensor *, int first_row, int rows, const void *data);

    bool (*prepare)(lb_program *); /* sets program->state, which discard frees even on failure */
    void (*discard)(lb_program *);
    bool (*run)(lb_program *, const step_plan *);
    bool (*resample)(lb_program *, const step_plan *, int output); /* into picks[0] */
    /* Runs again the ops that write to pages and slots, on the inputs that some drafts had. */
    bool (*commit)(lb_program *, const step_plan *as_plain_rows, const int *draft_slots);
    size_t (*unit_bytes)(const lb_program *, int unit);
    bool (*copy)(lb_program *, int unit, int to, int from, void *host);
    bool (*download)(const lb_program *, int buffer, int rows, float *out);
    /* NULL in a back end that launches no kernels. */
    bool (*profile)(lb_program *, const step_plan *, lb_launch *, int32_t *count);
} backend;

/* A back end's own device starts with this. */
struct lb_device {
    const struct backend *backend;
    int dependants;    /* atomic: weights and programs, each of which closes the device once more */
    const char *fault; /* set by the back end, for good, when its hardware fails */
};

struct lb_tensor {
    lb_device *device;
    lb_weights *owner;
    lb_shape shape;
    void *data; /* in the back end's layout; NULL while it is released */
};

typedef struct {
    const lb_op *first_op, *end_op;
    int vocabulary; /* tokens that every embedding has a row for */
    int logits;     /* tokens that the sampler chooses among; 0 if there is none */
} pass;

struct lb_program {
    lb_device *device;
    lb_program_spec spec; /* with its own copies of the arrays */
    pass passes[MAX_PASSES];
    int pass_count;
    row_place *places; /* [max_rows] */
    int *outputs;      /* [max_outputs] */
    void *state;
};

/* What the CUDA library exports, under the name lb_cuda_entry. It reports errors through `fail`. */
typedef lb_device *cuda_entry(int index, lb_gpu_facts *facts, bool (*fail)(const char *, ...));

static inline void hold(lb_device *device) {
    __atomic_fetch_add(&device->dependants, 1, __ATOMIC_SEQ_CST);
}

INLINE const lb_sequence *sequence_of(const step_plan *s, int row) {
    return &s->sequences[s->rows[row].sequence];
}

INLINE bool has_penalties(const lb_sampler *sampler) {
    return sampler->repetition_penalty != 1 || sampler->presence_penalty != 0 ||
           sampler->frequency_penalty != 0;
}

/* A route holds its experts as floats. One that is out of range stands for the first. */
INLINE int expert_at(const float *route, int index, int experts) {
    return route[index] >= 0 && route[index] < (float)experts ? (int)route[index] : 0;
}

static inline bool writes_memory(const lb_op *op) {
    return op->kind == LB_STORE_KV || op->kind == LB_CONV || op->kind == LB_GATED_DELTA_NET;
}

/* The pages in a slot for a cache with a window. A step stores all its rows before any attends. */
static inline int ring_pages(const lb_program_spec *spec, int window) {
    return imin(ceil_div(window + spec->max_rows, LB_PAGE_TOKENS) + 1,
                ceil_div(spec->context, LB_PAGE_TOKENS));
}

bool validate_program(const lb_device *device, const lb_program_spec *spec);
