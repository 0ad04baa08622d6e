/* The lucebox engine runs programs: flat lists of coarse ops over a batch of token rows.
 *
 * A call that fails returns NULL or false and leaves the reason in lb_error(). Nothing aborts, and
 * no argument is kept past the call, except handles. Handles may be destroyed in any order, but
 * a program must not run once its weights are gone. A device runs one step at a time.
 *
 * cffi reads this file without its preprocessor lines, so constants are enums. */
#ifndef LUCEBOX_H
#define LUCEBOX_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)

enum {
    LB_PAGE_TOKENS = 64, /* positions in a page of KV cache */
    LB_MAX_DRAFTS = 64,  /* draft rows in a step */
    LB_MAX_TOP = 20,     /* alternatives reported with a pick */
    LB_OPERANDS = 3,     /* inputs, outputs or weights of an op */
    LB_NONE = -1
};

typedef struct lb_device lb_device;
typedef struct lb_weights lb_weights;
typedef struct lb_tensor lb_tensor;
typedef struct lb_program lb_program;

/* Why this thread's last call failed. */
const char *lb_error(void);

/* Devices ------------------------------------------------------------------------------------ */

/* The kernel sets that this CPU can run, fastest first; NULL past the last. */
const char *lb_cpu_kernels(int32_t index);
lb_device *lb_cpu_open(const char *kernels, int32_t threads);
void lb_device_close(lb_device *device);

/* Weights ------------------------------------------------------------------------------------ */

/* Rows enter and leave the engine in GGUF's block layouts. */
typedef enum {
    LB_F32,
    LB_F16,
    LB_BF16,
    LB_Q8_0,
    LB_Q4_0,
    LB_Q4_1,
    LB_Q5_0,
    LB_Q5_1,
    LB_IQ4_NL,
    LB_Q4_K,
    LB_Q5_K,
    LB_Q6_K,
    LB_IQ4_XS,
    LB_TYPE_COUNT
} lb_type;

typedef struct {
    int32_t type, rows, columns;
    bool is_vector; /* one F32 row that ops read element by element, such as a norm's gains */
} lb_shape;

/* Tensors are allocated together, so that they lie in order on huge pages. */
lb_weights *lb_weights_create(lb_device *device, const lb_shape *shapes, int32_t count);
lb_tensor *lb_weights_tensor(lb_weights *weights, int32_t index);
void lb_weights_destroy(lb_weights *weights);

/* Fills whole rows. Threads may write different rows at once. */
bool lb_tensor_write(lb_tensor *tensor, int32_t first_row, const void *data, size_t size);

/* Re-encodes whole blocks on the host, from any type to F32, Q8_0, Q5_0, Q4_K or Q6_K. */
bool lb_convert(int32_t from, const void *data, size_t size, int32_t to, void *out,
                size_t out_size);

/* Programs ----------------------------------------------------------------------------------- */

typedef enum {
    LB_EMBED,     /* out[0] = the token's row of weights[0] */
    LB_RMS_NORM,  /* out[0] = in[0] / sqrt(mean(in[0]^2) + scalar) * weights[0] */
    LB_MATMUL,    /* out[i] = weights[i] in[0] for each weight given; += with LB_ACCUMULATE */
    LB_GATED,     /* out[0] = silu(weights[0] in[0]) * (weights[1] in[0]) */
    LB_ANGLES,    /* out[0] = cosines, then sines, of position * weights[0] */
    LB_ROPE,      /* rotates each head of out[0] in place by the angles in[0] */
    LB_STORE_KV,  /* writes the keys in[0] and values in[1] to the cache */
    LB_ATTENTION, /* out[0] = softmax(scalar * in[0] K) V over the row's own past */
    LB_SELECT,    /* out[0] = the LB_ROW_OUTPUT rows of in[0] */
    LB_SAMPLE,    /* makes a pick from each row of logits in[0] */
    LB_OP_COUNT
} lb_op_kind;

enum {
    LB_ACCUMULATE = 1, /* LB_MATMUL */
    LB_NEIGHBOURS = 2  /* LB_ROPE pairs (2i, 2i + 1) instead of (i, i + angles) */
};

typedef struct {
    const char *name; /* for error messages */
    int32_t kind, flags;
    int32_t in[LB_OPERANDS], out[LB_OPERANDS]; /* buffers, or LB_NONE */
    const lb_tensor *weights[LB_OPERANDS];
    int32_t cache, head_dim;
    float scalar;
} lb_op;

typedef struct {
    int32_t width;
    bool selected; /* holds the output rows only */
} lb_buffer_spec;

typedef struct {
    int32_t heads, head_dim;
} lb_cache_spec;

typedef struct {
    const lb_op *ops;
    const lb_buffer_spec *buffers;
    const lb_cache_spec *caches;
    int32_t op_count, buffer_count, cache_count;
    int32_t max_rows, max_outputs; /* in a step */
    int32_t context;               /* positions in a sequence */
    int32_t pages;                 /* in each cache; they take memory once written */
} lb_program_spec;

/* Validates the program and reserves all the memory that its steps will use. */
lb_program *lb_program_create(lb_device *device, const lb_program_spec *spec);
void lb_program_destroy(lb_program *program);

/* Steps -------------------------------------------------------------------------------------- */

/* Applied in this order: penalties, biases, mask, temperature, top_k, top_p, min_p. */
typedef struct {
    float repetition_penalty;                  /* on the prompt and the reply; 1 is off */
    float presence_penalty, frequency_penalty; /* on the reply */
    const int32_t *bias_tokens;
    const float *biases;
    int32_t bias_count;
    const uint32_t *mask; /* a bit a token, set if allowed; NULL allows all */
    int32_t mask_words;
    float temperature; /* 0 is greedy */
    int32_t top_k;     /* 0 is off */
    float top_p, min_p;
    uint64_t seed;    /* a draw depends on this and the row's position alone */
    int32_t logprobs; /* alternatives to report, or LB_NONE to skip log-probabilities */
} lb_sampler;

typedef struct {
    const int32_t *pages;  /* the page of positions 0.., LB_PAGE_TOKENS.., and so on */
    const int32_t *tokens; /* by position; read only for penalties */
    int32_t page_count, token_count, prompt_length;
    lb_sampler sampler;
} lb_sequence;

enum {
    LB_ROW_OUTPUT = 1, /* compute logits and make a pick */
    LB_ROW_DRAFT = 2   /* leave the sequence's pages untouched until lb_commit */
};

/* The rows of a sequence are adjacent: first a chain of plain rows, then a tree of drafts. */
typedef struct {
    int32_t token, position, sequence;
    int32_t parent; /* an earlier row, or LB_NONE if the previous position is in the cache */
    int32_t flags;
    int32_t forced;      /* the token to pick, or LB_NONE to sample one */
    int32_t forced_rank; /* if above 0, force it only when it is among this many best logits */
} lb_row;

/* Log-probabilities are the model's own, before the sampler changes anything. */
typedef struct {
    int32_t token;  /* LB_NONE if the logits are not finite or the mask allows nothing */
    bool overruled; /* `forced_rank` was met, and the sampler had chosen otherwise */
    float logprob;
    int32_t top_count;
    int32_t top_tokens[LB_MAX_TOP];
    float top_logprobs[LB_MAX_TOP];
} lb_pick;

typedef struct {
    const lb_row *rows;
    const lb_sequence *sequences;
    int32_t row_count, sequence_count;
} lb_batch;

/* Runs the program. `picks` has room for one pick for each output row. */
bool lb_step(lb_program *program, const lb_batch *batch, lb_pick *picks);

/* Moves the drafts on the path to `row` into their pages. `batch` is that of the last step. */
bool lb_commit(lb_program *program, const lb_batch *batch, int32_t row);

/* Runs the program as far as `op` and copies out `buffer`, which must have `count` values. */
bool lb_trace(lb_program *program, const lb_batch *batch, int32_t op, int32_t buffer, float *out,
              size_t count);

#pragma GCC visibility pop

#endif
