/* What the ops that multiply by weights share: inputs in the form that a weight's kernel wants. */
#pragma once

#include "cpu/ops.h"
#include "cpu/panels.h"

typedef enum { FLOATS, BLOCKS, SUPER_BLOCKS, INPUT_FORMS } input_form;

typedef struct {
    char *data;
    size_t row_bytes;
} input;

static inline input from_row(input x, int row) {
    return (input){x.data + (size_t)row * x.row_bytes, x.row_bytes};
}

static inline input_form form_for(const lb_tensor *weight) {
    const int type = weight->shape.type;
    return is_float(type) ? FLOATS : has_super_blocks(type) ? SUPER_BLOCKS : BLOCKS;
}

static inline size_t encoded_bytes(input_form form, int width) {
    const size_t count = (size_t)width;
    return round_up(form == FLOATS   ? count * sizeof(float)
                    : form == BLOCKS ? count / BLOCK * sizeof(input_block)
                                     : count / SUPER_BLOCK * sizeof(input_super_block),
                    64);
}

static inline void encode(const kernel_set *kernels, input_form form, void *out, const float *x,
                          int width) {
    if (form == FLOATS) memcpy(out, x, (size_t)width * sizeof(float));
    else if (form == BLOCKS) kernels->quantize_blocks(out, x, width);
    else kernels->quantize_super_blocks(out, x, width);
}

static inline const void *weight_panel(const kernel_set *kernels, const lb_tensor *w, int panel) {
    return (const char *)w->data + (size_t)panel * panel_bytes(&w->shape, kernels->panel);
}

/* Lacks only a place for the results, which by default lie close together. */
static inline product product_of(const kernel_set *kernels, const lb_tensor *w, int panel, input x,
                                 int rows) {
    return (product){.weights = weight_panel(kernels, w, panel),
                     .columns = w->shape.columns,
                     .inputs = x.data,
                     .input_bytes = x.row_bytes,
                     .rows = rows,
                     .out_stride = (size_t)kernels->panel};
}

/* One panel's share, the `index`th, in fetching `count` panels from `first` on. */
static inline streams share_of_fetching(const kernel_set *kernels, const lb_tensor *w, int first,
                                        int count, int index) {
    const size_t bytes = panel_bytes(&w->shape, kernels->panel);
    const char *start = weight_panel(kernels, w, first);
    return streams_over(start + (size_t)index * bytes / (size_t)kernels->streams,
                        (size_t)count * bytes, kernels->streams);
}

/* How many panels are fetched together, and so how far ahead. */
static inline int lead_of(const kernel_set *kernels, const lb_tensor *w) {
    int count = 1;
    while ((size_t)count * panel_bytes(&w->shape, kernels->panel) < LEAD_BYTES) count *= 2;
    return count;
}

/* What to fetch, one lead before `panel` is needed. */
static inline streams fetch_for(const kernel_set *kernels, const lb_tensor *w, int panel) {
    const int lead = lead_of(kernels, w), index = panel & (lead - 1);
    return share_of_fetching(kernels, w, panel - index, lead, index);
}

static inline void multiply_panel(const kernel_set *kernels, const lb_tensor *w, product p,
                                  streams ahead) {
    p.ahead = &ahead;
    kernels->multiply[w->shape.type](&p);
}

static inline size_t gated_scratch(size_t rows) { return rows * 2 * MAX_PANEL * sizeof(float); }

/* One panel of the op's first weight, activated, times the same panel of its second. `next` is
 * the panel that will be needed one lead later. */
static inline void gated_panel(const op_call *c, int worker, int panel, int next, const input x[2],
                               int rows, float *restrict out, size_t stride) {
    const int width = c->kernels->panel;
    float *gates = scratch_of(c, worker), *values = gates + rows * width;
    for (int i = 0; i < 2; i++) {
        const lb_tensor *w = c->op->weights[i];
        product p = product_of(c->kernels, w, panel, x[i], rows);
        p.out = i ? values : gates;
        multiply_panel(c->kernels, w, p, fetch_for(c->kernels, w, next));
    }
    c->kernels->activate(gates, rows * width, c->op->activation);
    for (int row = 0; row < rows; row++, out += stride, gates += width, values += width)
        for (int i = 0; i < width; i++) out[i] = values[i] * gates[i];
}
