/* What the ops that multiply by weights share: activations in the format that a weight's kernel
 * takes, and the matmul of one panel. */
#pragma once

#include "cpu/ops.h"
#include "cpu/panels.h"

typedef enum { INPUT_F32, INPUT_BLOCKS, INPUT_SUPER_BLOCKS, INPUT_FORMATS } input_format;

/* Rows of activations in one format. */
typedef struct {
    char *data;
    size_t row_bytes;
} input_rows;

static inline input_rows from_row(input_rows x, int row) {
    return (input_rows){x.data + (size_t)row * x.row_bytes, x.row_bytes};
}

static inline input_format input_format_for(const lb_tensor *weight) {
    if (is_float(weight->shape.type)) return INPUT_F32;
    return has_super_blocks(weight->shape.type) ? INPUT_SUPER_BLOCKS : INPUT_BLOCKS;
}

static inline size_t input_row_bytes(input_format input, int width) {
    const size_t count = (size_t)width;
    switch (input) {
    case INPUT_F32: return round_up(count * sizeof(float), CACHE_LINE_BYTES);
    case INPUT_BLOCKS: return round_up(count / BLOCK * sizeof(input_block), CACHE_LINE_BYTES);
    case INPUT_SUPER_BLOCKS:
        return round_up(count / SUPER_BLOCK * sizeof(input_super_block), CACHE_LINE_BYTES);
    case INPUT_FORMATS: break;
    }
    __builtin_unreachable();
}

static inline void encode_row(const kernel_set *kernels, input_format input, void *out,
                              const float *x, int width) {
    switch (input) {
    case INPUT_F32: memcpy(out, x, (size_t)width * sizeof(float)); break;
    case INPUT_BLOCKS: kernels->quantize_blocks(out, x, width); break;
    case INPUT_SUPER_BLOCKS: kernels->quantize_super_blocks(out, x, width); break;
    case INPUT_FORMATS: break;
    }
}

static inline const void *weight_panel(const kernel_set *kernels, const lb_tensor *w, int panel) {
    return (const char *)w->data + (size_t)panel * panel_bytes(&w->shape, kernels->panel);
}

/* Returns the arguments for one panel times `rows` rows of `x`. The caller sets `out`, and also
 * `out_stride` unless the results are to lie one panel apart. */
static inline matmul_args panel_args(const kernel_set *kernels, const lb_tensor *w, int panel,
                                     input_rows x, int rows) {
    return (matmul_args){
        .weights = weight_panel(kernels, w, panel),
        .columns = w->shape.columns,
        .inputs = x.data,
        .input_bytes = x.row_bytes,
        .rows = rows,
        .out_stride = (size_t)kernels->panel,
    };
}

/* The `count` panels from `first` on are prefetched during `count` matmuls. This returns the
 * streams for the matmul numbered `index`. */
static inline prefetch_streams prefetch_share(const kernel_set *kernels, const lb_tensor *w,
                                              int first, int count, int index) {
    const size_t bytes = panel_bytes(&w->shape, kernels->panel);
    const char *start = weight_panel(kernels, w, first);
    return streams_over(start + (size_t)index * bytes / (size_t)kernels->streams,
                        (size_t)count * bytes, kernels->streams);
}

/* Returns how many panels are prefetched together, and so how far ahead. It is a power of two. */
static inline int prefetch_distance(const kernel_set *kernels, const lb_tensor *w) {
    int count = 1;
    while ((size_t)count * panel_bytes(&w->shape, kernels->panel) < MIN_PREFETCH_BYTES) count *= 2;
    return count;
}

/* Returns the streams to prefetch when `panel` is one prefetch distance ahead. */
static inline prefetch_streams prefetch_for(const kernel_set *kernels, const lb_tensor *w,
                                            int panel) {
    const int distance = prefetch_distance(kernels, w);
    const int index = panel & (distance - 1);
    return prefetch_share(kernels, w, panel - index, distance, index);
}

static inline void matmul_panel(const kernel_set *kernels, const lb_tensor *w, matmul_args args,
                                prefetch_streams prefetch) {
    args.prefetch = &prefetch;
    kernels->matmul[w->shape.type](&args);
}

/* Adds the biases of one panel of an op's weight, if it has any, to that panel's results. */
static inline void add_panel_biases(const op_call *ctx, int weight, int panel, int rows,
                                    float *restrict results) {
    const float *biases = expert_biases(ctx->op, weight);
    if (!biases) return;
    const int width = ctx->kernels->panel;
    for (int row = 0; row < rows; row++)
        for (int i = 0; i < width; i++) results[row * width + i] += biases[panel * width + i];
}

static inline size_t glu_scratch_bytes(size_t rows) { return rows * 2 * MAX_PANEL * sizeof(float); }

/* Computes one panel of f(gate x) * (up x). `next` is the panel one prefetch distance ahead. */
static inline void glu_panel(const op_call *ctx, int worker, int panel, int next,
                             const input_rows x[2], int rows, float *restrict out, size_t stride) {
    const int width = ctx->kernels->panel;
    float *gate = scratch_of(ctx, worker);
    float *up = gate + rows * width;
    for (int i = GATE; i <= UP; i++) {
        const lb_tensor *w = ctx->op->weights[i];
        matmul_args args = panel_args(ctx->kernels, w, panel, x[i], rows);
        args.out = i == GATE ? gate : up;
        matmul_panel(ctx->kernels, w, args, prefetch_for(ctx->kernels, w, next));
        add_panel_biases(ctx, i, panel, rows, args.out);
    }
    if (ctx->op->flags & LB_CLAMPED) {
        const float limit = ctx->op->scalar;
        for (int i = 0; i < rows * width; i++) gate[i] = clamped_gate(gate[i], limit);
        for (int i = 0; i < rows * width; i++) up[i] = clamped_up(up[i], limit);
    }
    ctx->kernels->activate(gate, rows * width, ctx->op->activation);
    for (int row = 0; row < rows; row++) {
        for (int i = 0; i < width; i++) out[i] = up[i] * gate[i];
        out += stride;
        gate += width;
        up += width;
    }
}
