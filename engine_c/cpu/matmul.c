/* Matrix products: the input is quantised once, then threads share out the weights' panels. */
#include "cpu/products.h"

typedef struct {
    const op_call *call;
    input inputs[INPUT_FORMS]; /* with no data where no weight needs the form */
} matmul;

static size_t bytes_needed(const op_call *c, input_form form) {
    bool needed = false;
    for (int i = 0; i < LB_OPERANDS && c->op->weights[i]; i++)
        needed |= form_for(c->op->weights[i]) == form;
    return needed ? encoded_bytes(form, c->in[0].width) : 0;
}

static void quantize_rows(void *context, int begin, int end, int worker) {
    (void)worker;
    const matmul *m = context;
    const op_call *c = m->call;
    for (int row = begin; row < end; row++)
        for (input_form form = BLOCKS; form < INPUT_FORMS; form++)
            if (m->inputs[form].data)
                encode(c->kernels, form, from_row(m->inputs[form], row).data, row_of(c->in[0], row),
                       c->in[0].width);
}

static matmul prepare_inputs(const op_call *c) {
    matmul m = {c, {[FLOATS] = {(char *)c->in[0].data, c->in[0].stride * sizeof(float)}}};
    char *space = c->shared_scratch;
    for (input_form form = BLOCKS; form < INPUT_FORMS; form++) {
        const size_t bytes = bytes_needed(c, form);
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

typedef struct {
    int weight, panel;
} place;

/* Tasks number the panels of all the op's weights in a row. Past the end, this is the last. */
static place place_of(const op_call *c, int task) {
    for (int weight = 0;; task -= panel_count(c, weight++)) {
        const bool is_last = weight + 1 == LB_OPERANDS || !c->op->weights[weight + 1];
        if (is_last || task < panel_count(c, weight))
            return (place){weight, imin(task, panel_count(c, weight) - 1)};
    }
}

static void matmul_panels(void *context, int begin, int end, int worker) {
    (void)worker;
    const matmul *m = context;
    const op_call *c = m->call;
    for (int task = begin; task < end; task++) {
        const place at = place_of(c, task);
        const lb_tensor *w = c->op->weights[at.weight];
        const place next = place_of(c, task + lead_of(c->kernels, w));
        product p = product_of(c->kernels, w, at.panel, m->inputs[form_for(w)], c->rows);
        p.out = c->out[at.weight].data + at.panel * c->kernels->panel;
        p.out_stride = c->out[at.weight].stride;
        p.accumulate = c->op->flags & LB_ACCUMULATE;
        multiply_panel(c->kernels, w, p,
                       fetch_for(c->kernels, c->op->weights[next.weight], next.panel));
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
    const input inputs[] = {m->inputs[form_for(c->op->weights[0])],
                            m->inputs[form_for(c->op->weights[1])]};
    const int lead = lead_of(c->kernels, c->op->weights[0]), last = panel_count(c, 0) - 1;
    for (int panel = begin; panel < end; panel++)
        gated_panel(c, worker, panel, imin(panel + lead, last), inputs, c->rows,
                    c->out[0].data + panel * c->kernels->panel, c->out[0].stride);
}

static void run_gated(op_call *c) {
    matmul m = prepare_inputs(c);
    pool_for(c->pool, panel_count(c, 0), gated_panels, &m);
}

static scratch_size matmul_scratch(const op_call *c) {
    const size_t rows = (size_t)c->rows;
    return (scratch_size){rows * (bytes_needed(c, BLOCKS) + bytes_needed(c, SUPER_BLOCKS)),
                          c->op->kind == LB_GLU ? gated_scratch(rows) : 0};
}

const cpu_op MATMUL_OP = {run_matmul, matmul_scratch}, GATED_OP = {run_gated, matmul_scratch};
