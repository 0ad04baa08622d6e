/* The seam between the core, which validates, and a back end, which trusts what it is given. */
#pragma once

#include "core/common.h"

/* These bound every size in a program, so that no product of sizes overflows. */
enum {
    MAX_WIDTH = 1 << 22,   /* floats in a buffer's row, and rows of a matrix */
    MAX_COLUMNS = 1 << 18, /* of a matrix */
    MAX_ROWS = 1 << 16,    /* in a step */
    MAX_CONTEXT = 1 << 24,
    MAX_PAGES = 1 << 24,
    MAX_SLOTS = 1024,    /* the pages of all their sliding windows are numbered by an int */
    MAX_ITEMS = 1 << 16, /* tensors, ops, buffers, KV caches or states */
    MAX_HEAD_DIM = 1024,
    MAX_ACTIVE_EXPERTS = 1024, /* for one row */
    MAX_TOP_K = 256,
    MAX_PASSES = 8,
    MAX_TAPS = 8,          /* of a convolution */
    MAX_MICRO_BATCHES = 8, /* in a step */
};

enum { EXPERT_ALIGNMENT = 32 }; /* an expert's matrices start on a whole panel or tile */

/* A row finds the positions below `paged` in its sequence's pages. The rest of its past is itself
 * and its ancestors, which are draft rows. */
typedef struct {
    int paged;
    int draft_index; /* the row's index among the step's draft rows, or LB_NONE for a plain row */
    /* These count the step's later rows of its sequence, and of its bidirectional image. */
    int rest_of_sequence, rest_of_image;
    int rotary[LB_AXIS_COUNT];
} row_place;

/* A step plan is a validated batch. */
typedef struct {
    const lb_row *rows;
    const lb_sequence *sequences;
    row_place *places; /* [row_count] */
    int *outputs;      /* [output_count] indices of rows */
    int row_count, output_count;
    const float *inputs; /* [input_count][input_width] */
    int input_count, input_width;
    lb_sampled_token *sampled; /* [output_count] */
    const lb_op *first_op, *end_op;
    int link; /* the steps before it in its chain */
    /* A pipeline may run a step in pieces. Each has its own rows, which follow so many others. */
    bool is_piece;
    int first_row, first_output;
    void *awaited; /* a mark on another GPU, which a GPU's ops must wait for; or NULL */
} step_plan;

typedef bool step_action(lb_program *, const step_plan *);

/* A meta device uses only close, tensor_bytes, prepare and discard. */
typedef struct backend {
    void (*close)(lb_device *);

    void *(*allocate)(lb_device *, size_t bytes); /* returns zeroed memory */
    void (*release)(lb_device *, void *memory, size_t bytes);
    /* Frees memory but keeps its addresses. If this is NULL, unloaded tensors move instead. */
    void (*decommit)(lb_device *, void *memory, size_t bytes);
    /* These give the offloaded ones among some tensors the host's memory, and take one's back. */
    bool (*offload)(lb_tensor *, int count);
    void (*release_offloaded)(lb_tensor *);
    size_t (*tensor_bytes)(const lb_device *, const lb_shape *);
    bool (*upload)(lb_tensor *, int first_row, int rows, const void *data);

    /* Sets the program's `memory` and `state`. Even after a failure, discard frees the state. */
    bool (*prepare)(lb_program *);
    void (*discard)(lb_program *);

    /* A step is submit, then wait. A back end that computes in wait has no submit. All the
     * steps of a chain are submitted, and then all are awaited. */
    step_action *submit, *wait;
    bool (*resample)(lb_program *, const step_plan *, int output); /* writes sampled[0] */
    /* Runs again the ops that write to pages and state slots, on the inputs of some draft rows. */
    bool (*commit)(lb_program *, const step_plan *as_plain_rows, const int *draft_indices);
    bool (*copy)(lb_program *, int unit, int to, int from, void *host);
    bool (*download)(const lb_program *, int buffer, int rows, float *out);
    /* A back end that launches no kernels has no profile. */
    bool (*profile)(lb_program *, const step_plan *, lb_launch *, int32_t *count);
    /* Only programs with offloaded experts get these calls. */
    bool (*read_use_counts)(lb_program *, float *counts);
    bool (*write_use_counts)(lb_program *, const float *counts);

    /* A back end that has `submit` needs these in a pipeline. Every GPU can use pinned memory. */
    void *(*pin)(lb_device *, size_t bytes);
    void (*unpin)(lb_device *, void *memory);
    /* Returns a mark, which is reached when all that has been submitted is done. The next call with
     * the same micro-batch moves it. */
    void *(*mark)(lb_program *, int micro_batch);
    bool (*await_mark)(lb_program *, void *mark);
} backend;

/* A back end's own device struct starts with this one. */
struct lb_device {
    const struct backend *backend;
    bool is_meta, can_offload;
    int dependants;    /* atomic: weights and programs, each of which closes the device once more */
    const char *fault; /* the back end sets this, for good, when its hardware fails */
    int candidates[LB_KNOB_COUNT]; /* how many each knob has */
    int chosen[LB_KNOB_COUNT];
};

struct lb_tensor {
    lb_device *device;
    lb_weights *owner;
    lb_shape shape;
    void *data;     /* in the back end's layout; NULL while it has no memory */
    bool is_pinned; /* it is offloaded, and a GPU's kernels can read it there */
};

typedef struct {
    const lb_op *first_op, *end_op;
    int embedded_tokens; /* every embedding table of the pass has at least this many rows */
    int logits;          /* tokens that the sampler chooses among, or 0 if it does not sample */
    int input_width, output_width;
    bool needs_inputs;              /* every row must name an input vector */
    int received_width, sent_width; /* floats in a row, over all values */
} pass;

struct lb_program {
    lb_device *device;
    lb_program_spec spec; /* with its own copies of the arrays */
    pass passes[MAX_PASSES];
    lb_memory memory;
    lb_expert_stats expert_stats; /* which the back end keeps */
    row_place *places;            /* [max_rows] */
    int *outputs;                 /* [max_outputs] */
    lb_row *link_rows;            /* [max_outputs] */
    bool is_pending;              /* a step has been submitted and not awaited */
    step_plan pending_step;
    lb_chain pending_chain;
    float *pending_vectors;
    lb_pipeline *pipeline; /* of which it is a stage, until that ends */
    bool has_been_stage;
    float *inbox, *outbox; /* on the host, and the pipeline's */
    void *state;           /* the back end's */
};

/* The CUDA library exports one of these as lb_cuda_entry. It does not link the core, so it is given
 * the function that records errors. */
typedef bool error_reporter(lb_status code, const char *format, ...);
typedef lb_device *cuda_entry(int index, lb_gpu_info *info, error_reporter *report);

/* Keeps the device open until one more lb_device_close. */
static inline void retain_device(lb_device *device) {
    __atomic_fetch_add(&device->dependants, 1, __ATOMIC_SEQ_CST);
}

INLINE const lb_sequence *sequence_of(const step_plan *step, int row) {
    return &step->sequences[step->rows[row].sequence];
}

INLINE bool has_penalties(const lb_sampler *sampler) {
    return sampler->repetition_penalty != 1 || sampler->presence_penalty != 0 ||
           sampler->frequency_penalty != 0;
}

INLINE int chained_token(int sampled) { return sampled == LB_NONE ? 0 : sampled; }

/* A route holds its experts as floats. An index that is out of range stands for the first. */
INLINE int expert_at(const float *route, int index, int experts) {
    const bool is_valid = route[index] >= 0 && route[index] < (float)experts;
    return is_valid ? (int)route[index] : 0;
}

/* Returns one of an output row's predecessors in LB_PAIR_SCORES. `candidates` is in[0], whose rows
 * are `stride` floats apart. A token that is out of range stands for the first. */
INLINE int predecessor_at(const step_plan *step, int output, const float *candidates, size_t stride,
                          int index, int vocabulary) {
    const int row = step->outputs[output];
    const int parent = step->rows[row].parent;
    if (output > 0 && step->outputs[output - 1] == parent)
        return expert_at(candidates + (size_t)(output - 1) * stride, index, vocabulary);
    const int token = step->rows[parent == LB_NONE ? row : parent].token;
    return token < vocabulary ? token : 0;
}

/* The weights of LB_GLU and LB_EXPERTS, in the op's order. */
enum { GATE, UP, DOWN, EXPERT_BIASES };

static inline int expert_count(const lb_op *op) {
    return op->weights[GATE]->shape.rows / op->weights[DOWN]->shape.columns;
}

static inline bool has_offloaded_experts(const lb_op *op) {
    return op->kind == LB_EXPERTS && op->weights[GATE]->shape.is_offloaded;
}

/* Returns the biases of the rows of GATE, UP or DOWN, or NULL if the op has none. */
static inline const float *expert_biases(const lb_op *op, int weight) {
    const lb_tensor *biases = op->weights[EXPERT_BIASES];
    if (!biases || !biases->data) return NULL;
    return (const float *)biases->data + weight * op->weights[GATE]->shape.rows;
}

/* These are the two factors of LB_CLAMPED, before the activation. They keep a NaN. */
INLINE float clamped_gate(float gate, float limit) { return gate > limit ? limit : gate; }
INLINE float clamped_up(float up, float limit) {
    return (up < -limit ? -limit : clamped_gate(up, limit)) + 1;
}

/* `bounds` are the least and the greatest result of LB_CLAMP. It keeps a NaN. */
INLINE float clamped(float x, const float *bounds) {
    return x < bounds[0] ? bounds[0] : x > bounds[1] ? bounds[1] : x;
}

/* Returns the position by which LB_ROPE_ANGLES turns a pair. `axes` is its w1, or NULL. */
INLINE int rotary_position(const step_plan *step, int row, const float *axes, int pair) {
    if (!axes) return step->rows[row].position;
    return step->places[row].rotary[expert_at(axes, pair, LB_AXIS_COUNT)];
}

INLINE float position_factor(int position, int period, float beta) {
    return 1 + beta * logf((float)(1 + position / period));
}

/* Says whether the op writes to pages or state slots, which draft rows must not do. */
static inline bool writes_cache(const lb_op *op) {
    return op->kind == LB_STORE_KV || op->kind == LB_CONV || op->kind == LB_GATED_DELTA_NET;
}

/* Says whether the op reads its outputs before it writes them. */
static inline bool updates_in_place(const lb_op *op) {
    switch (op->kind) {
    case LB_ADD:
    case LB_BIAS:
    case LB_SCALE:
    case LB_MUL_ACT:
    case LB_SOFTCAP:
    case LB_POSITION_SCALE:
    case LB_ROPE: return true;
    default: return op->flags & (LB_ACCUMULATE | LB_OVERLAY);
    }
}

/* Returns the floats that a row takes in all of the op's inputs together. */
static inline size_t total_input_width(const lb_program_spec *spec, const lb_op *op) {
    size_t width = 0;
    for (int i = 0; i < LB_OPERANDS && op->in[i] != LB_NONE; i++)
        width += (size_t)spec->buffers[op->in[i]].width;
    return width;
}

/* Says whether the op computes only the output rows. */
static inline bool is_selected(const lb_program_spec *spec, const lb_op *op) {
    const int buffer = op->out[0] != LB_NONE ? op->out[0] : op->in[0];
    return spec->buffers[buffer].selected;
}

/* Returns where the step's rows of an LB_SEND or an LB_RECEIVE lie on the host, with no gaps. */
static inline float *handed_over(const lb_program *stage, const lb_op *op, const step_plan *step) {
    const bool sends = op->kind == LB_SEND;
    const size_t width = (size_t)stage->spec.buffers[sends ? op->in[0] : op->out[0]].width;
    const size_t earlier_values = (size_t)op->offset * (size_t)stage->spec.max_rows;
    return (sends ? stage->outbox : stage->inbox) + earlier_values +
           (size_t)step->first_row * width;
}

/* Returns the pages that a sliding window takes in a state slot. They also hold a whole step, which
 * stores all its rows before any of them attends. */
static inline int ring_pages(const lb_program_spec *spec, int window) {
    return imin(ceil_div(window + spec->max_rows, LB_PAGE_TOKENS) + 1,
                ceil_div(spec->context, LB_PAGE_TOKENS));
}

/* A region is one allocation of a program. Most hold only working memory. The others start with
 * their part of each page or of each state slot. */
typedef struct {
    size_t working_bytes;
    int unit; /* LB_PAGE, LB_SLOT or LB_NONE */
    size_t unit_bytes;
} region_size;

static inline region_size working_region(size_t bytes) {
    const region_size size = {bytes, LB_NONE, 0};
    return size;
}

static inline region_size state_region(size_t floats) {
    const region_size size = {0, LB_SLOT, floats * sizeof(float)};
    return size;
}

/* A KV cache has one page more than its sequences use, for the draft rows. */
static inline region_size cache_region(const lb_program_spec *spec, int window, size_t page_bytes) {
    region_size size = {page_bytes, LB_PAGE, page_bytes};
    if (window) {
        size.unit = LB_SLOT;
        size.unit_bytes *= (size_t)ring_pages(spec, window);
    }
    return size;
}

/* Adds a region to the program's memory, and returns the bytes to allocate for it. */
static inline size_t count_region(lb_program *program, region_size size) {
    const int units = size.unit == LB_PAGE ? program->spec.pages : program->spec.slots;
    program->memory.working += size.working_bytes;
    if (size.unit == LB_PAGE) program->memory.page += size.unit_bytes;
    if (size.unit == LB_SLOT) program->memory.slot += size.unit_bytes;
    return size.working_bytes + (size_t)units * size.unit_bytes;
}
