/* Matrix products: the input is quantised once, then threads share out the weights' panels. */
#include "cpu/ops.h"
#include "cpu/panels.h"

typedef enum { FLOATS, BLOCKS, SUPER_BLOCKS, INPUT_FORMS } input_form;

typedef struct {
    char *data; /* NULL if no weight needs this form */
    size_t row_bytes;
} input;

typedef struct {
    const op_call *call;
    input inputs[INPUT_FORMS];
} matmul;

static input_form form_for(const lb_tensor *weight) {
    const int type = weight->shape.type;
    return is_float(type) ? FLOATS : has_super_blocks(type) ? SUPER_BLOCKS : BLOCKS;
}

static size_t quantized_row_bytes(const op_call *c, input_form form) {
    const size_t width = (size_t)c->in[0].width;
    bool needed = false;
    for (int i = 0; i < LB_OPERANDS && c->op->weights[i]; i++)
        needed |= form_for(c->op->weights[i]) == form;
    return !needed          ? 0
           : form == BLOCKS ? round_up(width / BLOCK * sizeof(input_block), 64)
                            : width / SUPER_BLOCK * sizeof(input_super_block);
}

static void quantize_rows(void *context, int begin, int end, int worker) {
    (void)worker;
    const matmul *m = context;
    const op_call *c = m->call;
    const input small = m->inputs[BLOCKS], large = m->inputs[SUPER_BLOCKS];
    for (int row = begin; row < end; row++) {
        const float *x = row_of(c->in[0], row);
        if (small.data)
            c->kernels->quantize_blocks((void *)(small.data + (size_t)row * small.row_bytes), x,
                                        c->in[0].width);
        if (large.data)
            c->kernels->quantize_super_blocks((void *)(large.data + (size_t)row * large.row_bytes),
                                              x, c->in[0].width);
    }
}

static matmul prepare_inputs(const op_call *c) {
    matmul m = {c, {[FLOATS] = {(char *)c->in[0].data, c->in[0].stride * sizeof(float)}}};
    char *space = c->shared_scratch;
    for (input_form form = BLOCKS; form < INPUT_FORMS; form++) {
        const size_t bytes = quantized_row_bytes(c, form);
        if (!bytes) continue;
        m.inputs[form] = (input){space, bytes};
        space += bytes * (size_t)c->rows;
    }
    if (space != c->shared_scratch) for_light_rows(c, quantize_rows, &m);
    return m;
}

static int panel_count(const op_call *c, int weight) {
    return ceil_div(c->op->weights[weight]->shape.rows, c->kernels->panel);
}

static void multiply_panel(const matmul *m, int weight, int panel, float *out, size_t stride) {
    const op_call *c = m->call;
    const lb_tensor *w = c->op->weights[weight];
    const input x = m->inputs[form_for(w)];
    c->kernels->multiply[w->shape.type](&(product){
        .weights = (char *)w->data + (size_t)panel * panel_bytes(&w->shape, c->kernels->panel),
        .columns = w->shape.columns,
        .inputs = x.data,
        .input_bytes = x.row_bytes,
        .rows = c->rows,
        .out = out,
        .out_stride = stride,
        .accumulate = c->op->flags & LB_ACCUMULATE,
    });
}

/* Tasks number the panels of all the op's weights in a row. */
static void matmul_panels(void *context, int begin, int end, int worker) {
    (void)worker;
    const matmul *m = context;
    const op_call *c = m->call;
    for (int task = begin; task < end; task++) {
        int weight = 0, panel = task;
        while (panel >= panel_count(c, weight)) panel -= panel_count(c, weight++);
        const cpu_buffer out = c->out[weight];
        multiply_panel(m, weight, panel, out.data + panel * c->kernels->panel, out.stride);
    }
}

static void run_matmul(op_call *c) {
    matmul m = prepare_inputs(c);
    int panels = 0;
    for (int i = 0; i < LB_OPERANDS && c->op->weights[i]; i++) panels += panel_count(c, i);
    pool_for(c->pool, panels, matmul_panels, &m);
}

static void gated_panels(void *context, int begin, int end, int worker) {
    const matmul *m = context;
    const op_call *c = m->call;
    const int width = c->kernels->panel;
    float *gates = scratch_of(c, worker), *values = gates + c->rows * width;
    for (int panel = begin; panel < end; panel++) {
        multiply_panel(m, 0, panel, gates, (size_t)width);
        multiply_panel(m, 1, panel, values, (size_t)width);
        c->kernels->gate(values, gates, c->rows * width);
        for (int row = 0; row < c->rows; row++)
            memcpy(row_of(c->out[0], row) + panel * width, values + row * width,
                   (size_t)width * sizeof(float));
    }
}

static void run_gated(op_call *c) {
    matmul m = prepare_inputs(c);
    pool_for(c->pool, panel_count(c, 0), gated_panels, &m);
}

static scratch_size matmul_scratch(const op_call *c) {
    const size_t rows = (size_t)c->rows;
    return (scratch_size){
        rows * (quantized_row_bytes(c, BLOCKS) + quantized_row_bytes(c, SUPER_BLOCKS)),
        c->op->kind == LB_GATED ? rows * 2 * MAX_PANEL * sizeof(float) : 0};
}

const cpu_op MATMUL_OP = {run_matmul, matmul_scratch}, GATED_OP = {run_gated, matmul_scratch};
