/* The seam between the core, which validates, and a back end, which trusts what it is given. */
#pragma once

#include <stdatomic.h>

#include "core/common.h"

/* Bounds on every size in a program, so that no product of them overflows. */
enum { MAX_WIDTH = 1 << 22, MAX_ROWS = 1 << 16, MAX_CONTEXT = 1 << 24, MAX_HEAD_DIM = 1024 };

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
    lb_pick *picks; /* [output_count] */
} step_plan;

typedef struct {
    void (*close)(lb_device *);

    void *(*allocate)(lb_device *, size_t bytes); /* zeroed */
    void (*release)(lb_device *, void *memory, size_t bytes);
    size_t (*tensor_bytes)(const lb_device *, const lb_shape *);
    void (*upload)(lb_tensor *, int first_row, int rows, const void *data);

    bool (*prepare)(lb_program *); /* sets program->state, which discard frees even on failure */
    void (*discard)(lb_program *);
    bool (*run)(lb_program *, const step_plan *, int op_count);
    void (*commit)(lb_program *, const step_plan *, int draft_row);
    void (*download)(const lb_program *, int buffer, int rows, float *out);
} backend;

/* A back end's own device starts with this. */
struct lb_device {
    const backend *backend;
    atomic_int dependants; /* weights and programs, each of which closes the device once more */
};

struct lb_tensor {
    lb_device *device;
    lb_shape shape;
    void *data; /* in the back end's layout */
};

struct lb_program {
    lb_device *device;
    lb_program_spec spec; /* with its own copies of the arrays */
    int vocabulary;       /* tokens that every embedding has a row for */
    int logits;           /* tokens that the sampler chooses among */
    row_place *places;    /* [max_rows] */
    int *outputs;         /* [max_outputs] */
    void *state;
};

static inline const lb_sequence *sequence_of(const step_plan *s, int row) {
    return &s->sequences[s->rows[row].sequence];
}

static inline bool has_penalties(const lb_sampler *sampler) {
    return sampler->repetition_penalty != 1 || sampler->presence_penalty != 0 ||
           sampler->frequency_penalty != 0;
}

bool validate_program(const lb_device *device, const lb_program_spec *spec);
