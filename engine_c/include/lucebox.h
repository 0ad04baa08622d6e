/* The lucebox engine runs programs: flat lists of coarse ops over a batch of rows.
 *
 * A call that fails returns NULL or false, and lb_error_code() and lb_error() then say why. Nothing
 * aborts. Only handles are kept past a call, except by lb_submit. Handles may be destroyed in any
 * order, but a program must not run once its weights are gone. A device computes one step at a
 * time, so only one thread at a time may use its programs.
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
    LB_MAX_TOP = 20,     /* alternatives reported with a sampled token */
    LB_OPERANDS = 4,     /* inputs, outputs or weights of an op */
    LB_NONE = -1
};

/* Block-sparse attention works on blocks of positions. A row sees the first and the nearest blocks,
 * its own among them. It sees all if its own is one of the prompt's last blocks, or later. */
enum { LB_BLOCK_TOKENS = 128, LB_FIRST_BLOCKS = 2, LB_NEAR_BLOCKS = 4, LB_DENSE_BLOCKS = 2 };

typedef struct lb_device lb_device;
typedef struct lb_weights lb_weights;
typedef struct lb_tensor lb_tensor;
typedef struct lb_program lb_program;

typedef enum {
    LB_OK,            /* no call has failed on this thread */
    LB_BAD_ARGUMENT,  /* the call was refused, and changed nothing */
    LB_OUT_OF_MEMORY, /* something smaller may still fit */
    LB_DEVICE_FAILED  /* the device could not be opened, or is lost until the process ends */
} lb_status;

/* These describe the last call that failed on this thread. */
lb_status lb_error_code(void);
const char *lb_error(void);

/* Devices ------------------------------------------------------------------------------------ */

/* Names the kernel sets that this CPU can run, fastest first. Returns NULL past the last. */
const char *lb_cpu_kernels(int32_t index);
lb_device *lb_cpu_open(const char *kernels, int32_t threads);

typedef struct {
    char name[256];
    int32_t capability, driver; /* such as 86 and 12040 */
    size_t free_bytes;
} lb_gpu_info;

/* A GPU's driver holds at most this much for the CUDA graphs of a device's programs. */
enum { LB_GRAPH_BYTES = 136000000 };

/* `library` is the path of the CUDA back end, which stays loaded until the process ends. */
lb_device *lb_cuda_open(const char *library, int32_t index, lb_gpu_info *info);

/* A knob is a choice of how a GPU does some work. All its candidates give the same bits. */
typedef enum {
    LB_KNOB_FUSION,  /* its last candidate runs each op by itself */
    LB_KNOB_GEMV,    /* the matmuls of a decoding step */
    LB_KNOB_VERIFY,  /* those of a step with a draft tree */
    LB_KNOB_PREFILL, /* those of a prefill */
    LB_KNOB_ATTENTION,
    LB_KNOB_COUNT
} lb_knob;

/* Returns how many candidates a knob has on this device. A CPU has none. */
int32_t lb_device_candidates(const lb_device *device, int32_t knob);

/* Chooses a candidate for all later steps. A device starts with the first of each knob. */
bool lb_device_tune(lb_device *device, int32_t knob, int32_t candidate);

/* A meta device makes a dry run. It validates and lays out weights and programs as the real device
 * would, but allocates nothing, so they can be measured and not written or run. The one for CUDA
 * needs neither a GPU nor the CUDA back end. */
lb_device *lb_cpu_open_meta(const char *kernels, int32_t threads);
lb_device *lb_cuda_open_meta(void);

/* Returns false once the hardware has failed. All later work on that device fails too. */
bool lb_device_is_healthy(const lb_device *device);

/* The device goes, and its threads end, once its weights and programs have been destroyed too. */
void lb_device_close(lb_device *device);

/* Weights ------------------------------------------------------------------------------------ */

/* Rows enter and leave the engine in GGUF's block layouts. Those of FP8 and NVFP4 start with a
 * float that scales the whole row. */
typedef enum {
    LB_F32,
    LB_F16,
    LB_BF16,
    LB_FP8, /* E4M3 */
    LB_Q8_0,
    LB_Q4_0,
    LB_Q4_1,
    LB_Q5_0,
    LB_Q5_1,
    LB_IQ4_NL,
    LB_NVFP4,
    LB_Q4_K,
    LB_Q5_K,
    LB_Q6_K,
    LB_IQ4_XS,
    LB_Q2_K,
    LB_Q3_K,
    LB_IQ3_S,
    LB_IQ3_XXS,
    LB_IQ2_S,
    LB_IQ2_XS,
    LB_IQ2_XXS,
    LB_IQ1_S,
    LB_IQ1_M,
    LB_MXFP4,
    LB_Q2_0,
    LB_Q1_0,
    LB_FP8_BLOCK, /* 128 E4M3 weights after a float that scales them */
    LB_TYPE_COUNT
} lb_type;

/* Reports a type's block layout: the weights and the bytes in a block, and the bytes of the scale
 * that precedes each row's blocks (0 for most types). */
bool lb_type_layout(int32_t type, int32_t *block_size, int32_t *block_bytes, int32_t *header_bytes);

typedef struct {
    int32_t type, rows, columns;
    bool is_vector; /* one F32 row that ops read element by element, such as a norm's weight */
    /* A matrix of LB_EXPERTS that stays in the host's memory, in a GPU's layout. The GPU computes
     * with it all the same, from a program's expert cache. */
    bool is_offloaded;
} lb_shape;

/* Tensors are allocated together, so that they lie in order on huge pages. */
lb_weights *lb_weights_create(lb_device *device, const lb_shape *shapes, int32_t count);
lb_tensor *lb_weights_tensor(lb_weights *weights, int32_t index);
void lb_weights_destroy(lb_weights *weights);

/* These are the bytes that weights take when loaded, with the back end's padding. */
typedef struct {
    size_t on_device, offloaded;
    size_t unpinned; /* of the offloaded, which the system would not pin, and which are slower */
} lb_weights_size;

lb_weights_size lb_weights_bytes(const lb_weights *weights);

/* Frees their device memory until they are written again. Programs that use them stay valid. */
void lb_weights_unload(lb_weights *weights);

/* Fills whole rows. Threads may write different rows at once. An offloaded tensor takes multiples
 * of 32 rows, and an expert cache does not notice that they have changed. */
bool lb_tensor_write(lb_tensor *tensor, int32_t first_row, const void *data, size_t size);

/* Re-encodes whole rows on the host, from any type to F32, Q8_0, Q5_0, Q4_K or Q6_K. */
bool lb_convert(int32_t from, const void *data, size_t size, int32_t columns, int32_t to, void *out,
                size_t out_size);

/* Programs ----------------------------------------------------------------------------------- */

/* In these comments, f is the op's activation and w0, w1... are its weights. */
typedef enum {
    LB_EMBED,    /* out[0] = the token's row of w0 */
    LB_RMS_NORM, /* out[0] = x / sqrt(mean(x^2) + scalar) * w0, for each x of in[0] as wide as w0 */
    LB_LAYER_NORM, /* out[0] = (x - mean(x)) / sqrt(variance(x) + scalar) * w0 + w1 */
    LB_MATMUL,     /* out[i] = wi in[0] for each weight given */
    LB_GLU,        /* out[0] = f(w0 in[0]) * (w1 in[0]) */
    LB_ROUTE,      /* out[0] = the experts with the best f(in[0]) + w0, then their f(in[0]) * w1 */
    /* out[0] = the sum by the route in[1] of w2 (f(w0 in[0]) * (w1 in[0])), where each weight is
     * the experts' matrices, one below the other. If there is a vector w3, it holds a bias for each
     * row of w0, then of w1, then of w2. */
    LB_EXPERTS,
    /* w0 is matrices of `head_dim` rows, one below the other. Each head of out[0] is its own matrix
     * times its own head of in[0]. */
    LB_HEAD_MATMUL,
    /* out[0] = the indices of the largest values of in[0], best first, and then those values. Of
     * equal values the first is the better, and NaN counts as infinity. */
    LB_TOP_K,
    /* in[0] is the k candidate tokens of each output row, from LB_TOP_K. out[0] = those tokens, and
     * then for each predecessor p and each candidate c:
     *     c's value + the sum of (p's row of w0) * in[1] * (c's row of w1)
     * The k predecessors are the parent's candidates if it is the previous output row. Otherwise
     * all are the parent's token, or the row's own if it has no parent. */
    LB_PAIR_SCORES,
    LB_SLICE,  /* each head of out[0] = that of in[0], which is `head_dim` wide, from `offset` on */
    LB_CONCAT, /* each head of out[0], which is `head_dim` wide, = that of in[0], then of in[1] */
    LB_ADD,    /* out[0] += in[0] */
    LB_BIAS,   /* out[0] = f(out[0] + w0) */
    LB_SCALE,  /* out[0] *= w0, a single value */
    LB_MUL_ACT, /* out[0] *= f(in[0]); a narrower in[0] has one value for each part of out[0] */
    LB_SOFTCAP, /* out[0] = scalar * tanh(out[0] / scalar) */
    LB_CLAMP,   /* out[0] = in[0], kept between the two values of w0 */
    LB_POSITION_SCALE, /* out[0] *= 1 + scalar * log(1 + floor(position / period)) */
    /* out[0] = scalar * the cosines, then the sines, of (position + offset) * w0. If there is a w1,
     * it holds an lb_axis for each of w0, and the row's rotary position on that axis is used. */
    LB_ROPE_ANGLES,
    LB_ROPE,     /* rotates each head of out[0] in place by the angles in[0] */
    LB_STORE_KV, /* writes the keys in[0] and, unless the cache is latent, the values in[1] */
    /* out[0] = softmax(scalar * in[0] K) V over the row's past. If there is a mask in[1], each head
     * skips the blocks that have a 0 there, except the row's own. If there is a w0, it holds each
     * head's sink: one more logit in the softmax, which has no value. */
    LB_ATTENTION,
    /* out[0] = a mask, as [head of in[0]][block of the context]. It has a 1 for the blocks that a
     * row always sees, and for those whose mean key's product with the head is within `scalar` of
     * the best. The best is taken over the blocks before the nearest two. */
    LB_RANK_BLOCKS,
    /* out[0][position] = the largest weight that any head of in[0] gives the position in
     * softmax(scalar * in[0] K), over the row's past in pages. It is 0 beyond that. */
    LB_SALIENCE,
    /* out[0] = f(the sum of w0's taps times in[0] at the last positions), oldest first */
    LB_CONV,
    /* out[0] = the sum of (w0 + in[1]) times in[0] at the row and its ancestors in the step, newest
     * first. w0 is [tap][channel], and in[1] is [tap][group of neighbouring channels]. */
    LB_DYNAMIC_CONV,
    /* in[0] is all q, then all k, then all v, and q and k are normalised. For each head of v:
     *     S *= exp(w0 * softplus(in[1] + w1))
     *     S += k (sigmoid(in[2]) * (v - S'k))'
     *     out[0] = S'q / sqrt(head_dim) */
    LB_GATED_DELTA_NET,
    LB_READ_STATE, /* out[0] = the last input of the two-tap LB_CONV that has the same state */
    LB_SELECT,     /* out[0] = the LB_ROW_OUTPUT rows of in[0] */
    LB_SAMPLE,     /* samples a token from each row of logits in[0]. It must end its pass */
    LB_INPUT,      /* out[0] = the input vector that the row names, from `offset` on */
    LB_OUTPUT,     /* returns the rows of in[0], a selected buffer. It must end its pass */
    /* These hand a value to the next stage of a pipeline. A stage's values lie side by side, and
     * `offset` is the width of those before this one. */
    LB_SEND,    /* the next stage receives in[0] */
    LB_RECEIVE, /* out[0] = what the stage before has sent */
    LB_OP_COUNT
} lb_op_kind;

typedef enum {
    LB_IDENTITY,
    LB_SILU,
    LB_GELU,       /* the tanh form */
    LB_EXACT_GELU, /* x (1 + erf(x / sqrt(2))) / 2 */
    LB_QUICK_GELU, /* x sigmoid(1.702 x) */
    LB_SIGMOID,
    LB_TANH,
    LB_SOFTPLUS,
    LB_SOFTMAX /* for LB_ROUTE only */
} lb_activation;

enum {
    /* LB_MATMUL and LB_EXPERTS add to their outputs, and so does LB_INPUT in the rows that name a
     * vector. LB_SALIENCE keeps the larger of its old and its new output. */
    LB_ACCUMULATE = 1,
    /* LB_ROPE pairs (2i, 2i + 1) instead of (i, i + angles). */
    LB_INTERLEAVED = 2,
    /* LB_ROUTE scales the chosen f(in[0]) to a sum of 1. */
    LB_NORMALIZE = 4,
    /* LB_GATED_DELTA_NET's value head h uses the key head h % key heads, not h / their ratio. */
    LB_TILED_KEY_HEADS = 8,
    /* LB_ATTENTION sees all that the sequence's last row in the step sees. */
    LB_NON_CAUSAL = 16,
    /* LB_INPUT updates out[0] in place, and leaves alone the rows that name no vector. So vectors
     * can stand in for the embeddings of some tokens. */
    LB_OVERLAY = 32,
    /* LB_EXPERTS computes f(min(gate, scalar)) * (clamp(up, -scalar, scalar) + 1). */
    LB_CLAMPED = 64,
    /* LB_ATTENTION lets a row of a bidirectional image see all of that image's rows in the step. */
    LB_WHOLE_IMAGES = 128
};

typedef struct {
    const char *name; /* for error messages */
    int32_t kind, flags, activation;
    int32_t in[LB_OPERANDS], out[LB_OPERANDS]; /* buffers, or LB_NONE */
    const lb_tensor *weights[LB_OPERANDS];
    int32_t cache, state, head_dim, offset, period;
    float scalar;
} lb_op;

typedef struct {
    int32_t width;
    bool selected; /* holds the output rows only */
} lb_buffer_spec;

/* A quantised type holds a head after a Hadamard rotation, with one scale for 32 values. F32 is for
 * the CPU, and not for a latent cache. */
typedef enum {
    LB_KV_F32,
    LB_KV_F16,
    LB_KV_Q8_0,
    LB_KV_Q4_0,
    LB_KV_TQ3_0,
    LB_KV_TYPE_COUNT
} lb_kv_type;

typedef struct {
    int32_t n_kv_heads, head_dim;
    int32_t window; /* if above 0, a sliding window, which lies in state slots and not in pages */
    int32_t first;  /* no row sees the positions before this */
    /* If above 0, the cache is latent: it stores only keys, and this many of a key's first
     * dimensions serve as its value. The two types must then be the same. */
    int32_t latent_dim;
    int32_t key_type, value_type;
} lb_cache_spec;

/* A recurrent state is a matrix of floats in each state slot. It is zero before position 0. */
typedef struct {
    int32_t rows, columns;
} lb_state_spec;

/* A pass takes the ops that follow those of the pass before it. It ends in LB_SAMPLE, in LB_OUTPUT,
 * or in neither if it only fills the KV cache or is only traced. */
typedef struct {
    int32_t op_count;
    int32_t input_width;  /* floats in the vectors that LB_INPUT reads, or 0 if it has none */
    int32_t output_width; /* floats in the vectors that LB_OUTPUT returns, or 0 if it has none */
} lb_pass_spec;

/* A program is one or more passes, such as a model's and its draft model's. The passes share pages
 * and state slots, but no values. */
typedef struct {
    const lb_pass_spec *passes;
    const lb_op *ops;
    const lb_buffer_spec *buffers;
    const lb_cache_spec *caches;
    const lb_state_spec *states;
    int32_t pass_count, op_count, buffer_count, cache_count, state_count;
    int32_t max_rows, max_outputs; /* in a step */
    int32_t context;               /* positions in a sequence */
    int32_t pages, slots;
    /* The cache holds at least one layer's offloaded experts of each shape, and at most all. */
    size_t expert_cache_bytes;
} lb_program_spec;

/* Validates the program and reserves all the memory that its steps will use. */
lb_program *lb_program_create(lb_device *device, const lb_program_spec *spec);

/* A pending step is abandoned. */
void lb_program_destroy(lb_program *program);

/* A program reserves working + expert_cache + pages * page + slots * slot bytes on its device. A
 * GPU takes them at once, and a CPU as they are first written. */
typedef struct {
    size_t working; /* buffers, scratch memory and the room for draft rows */
    size_t page;    /* one page of every KV cache that has no window */
    size_t slot;    /* one state slot: every recurrent state and sliding window of a sequence */
    size_t expert_cache;
    size_t hand_over; /* of the host's memory, which a pipeline takes for what the program sends */
} lb_memory;

lb_memory lb_program_memory(const lb_program *program);

/* Steps -------------------------------------------------------------------------------------- */

/* The settings apply in this order: penalties, biases, mask, temperature, top_k, top_p, min_p. */
typedef struct {
    float repetition_penalty;                  /* on the prompt and the reply; 1 is off */
    float presence_penalty, frequency_penalty; /* on the reply */
    const int32_t *bias_tokens;                /* each at most once */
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

/* A row has a rotary position on each of these axes. Text has the same one on all. */
typedef enum { LB_AXIS_TIME, LB_AXIS_Y, LB_AXIS_X, LB_AXIS_COUNT } lb_axis;

/* An image takes the positions from `start` on, one row of its grid after another. If text there
 * would have the rotary position t, then its cell (y, x) has (t, t + y, t + x), and the text after
 * it goes on from t + max(rows, columns). */
typedef struct {
    int32_t start, rows, columns;
    bool is_bidirectional; /* see LB_WHOLE_IMAGES */
} lb_image;

typedef struct {
    const int32_t *pages;   /* the page of positions 0.., LB_PAGE_TOKENS.., and so on */
    const int32_t *tokens;  /* by position; read only for penalties, which skip negative ones */
    const lb_image *images; /* in order */
    int32_t page_count, token_count, image_count, prompt_length;
    int32_t slot;   /* the state slot, if the program has recurrent states or windows */
    int32_t window; /* if above 0, attention sees only this many positions, which is lossy */
    lb_sampler sampler;
} lb_sequence;

enum {
    LB_ROW_OUTPUT = 1, /* return a sampled token or a vector for the row */
    LB_ROW_DRAFT = 2   /* leave the sequence's pages and state slot untouched until lb_commit */
};

/* The rows of a sequence are adjacent: first a chain of plain rows, then a tree of drafts. */
typedef struct {
    int32_t token, position, sequence;
    int32_t parent; /* an earlier row, or LB_NONE if the previous position is in the cache */
    int32_t flags;
    int32_t forced;      /* the token to return, or LB_NONE to sample one */
    int32_t forced_rank; /* if above 0, force it only when it is among this many best logits */
    int32_t input;       /* which of the batch's input vectors is the row's, or LB_NONE */
} lb_row;

/* Log-probabilities are the model's own, before the sampler changes anything. */
typedef struct {
    int32_t token;   /* LB_NONE if the logits are not finite or the mask allows nothing */
    bool was_forced; /* `forced_rank` was met, and the sampler had chosen otherwise */
    float logprob;
    int32_t top_count;
    int32_t top_tokens[LB_MAX_TOP];
    float top_logprobs[LB_MAX_TOP];
} lb_sampled_token;

/* A chain is a step and the links that follow it, all awaited at once. A link has the rows of the
 * step before it, with the tokens that were sampled for them, or 0 where none was. These must be
 * plain output rows, each of its own sequence, with no penalties. */
typedef struct {
    int32_t links;  /* 0 for a step by itself */
    int32_t pass;   /* of the links */
    int32_t stride; /* 1 if a link stands one position further on, or else 0 */
} lb_chain;

typedef struct {
    const lb_row *rows;
    const lb_sequence *sequences;
    const float *inputs; /* [input_count][the pass's input_width] */
    int32_t row_count, sequence_count;
    int32_t input_count, input_width;
    int32_t pass;
    lb_chain chain; /* Only lb_submit takes links. Their results follow the step's own. */
} lb_batch;

/* A step writes its results here. The pointer that does not suit its pass must be NULL. */
typedef struct {
    lb_sampled_token *tokens; /* [output rows], for a pass that ends in LB_SAMPLE */
    float *vectors;           /* [output rows][output_width], for a pass that ends in LB_OUTPUT */
} lb_results;

/* Validates a step and starts it. The arrays of `batch` and `results` stay borrowed until lb_wait
 * returns. Meanwhile the program refuses every call that can fail, but for lb_wait.
 *
 * A GPU computes from now on. On a CPU the calling thread is one of those that compute, so the work
 * is done in lb_wait. */
bool lb_submit(lb_program *program, const lb_batch *batch, lb_results results);

/* Finishes the pending step and writes its results. Even if it fails, the step is over. */
bool lb_wait(lb_program *program);

/* Runs one op of a step, counted from the start of its pass. All of them in order make the step,
 * if the program does nothing else in between, and the last writes `results`. So a long step can
 * share its device with other programs. */
bool lb_run_op(lb_program *program, const lb_batch *batch, lb_results results, int32_t op);

/* Runs a whole step, one op at a time. `seconds` has room for each op of the pass. */
bool lb_timed_step(lb_program *program, const lb_batch *batch, lb_results results, double *seconds);

typedef struct {
    const char *kernel; /* its name, which the library owns */
    int32_t op;         /* its index in the program */
    float seconds;
} lb_launch;

/* Runs a whole step on a GPU, and times each kernel. `count` goes in as the room in `launches`, and
 * comes back as their number. */
bool lb_profile_step(lb_program *program, const lb_batch *batch, lb_results results,
                     lb_launch *launches, int32_t *count);

/* Samples again from the logits of an output row of the last step. `batch` is that step's, but its
 * masks and forced tokens may have changed, and it needs no input vectors. */
bool lb_resample(lb_program *program, const lb_batch *batch, int32_t row, lb_sampled_token *token);

/* Writes the draft rows on the path to `row` to their sequence's pages and state slot. `batch` is
 * that of the last step, and needs no input vectors. */
bool lb_commit(lb_program *program, const lb_batch *batch, int32_t row);

/* For debugging: runs the pass as far as `op`, and copies out `buffer`, of `count` floats. */
bool lb_trace(lb_program *program, const lb_batch *batch, int32_t op, int32_t buffer, float *out,
              size_t count);

/* Pipelines ---------------------------------------------------------------------------------- */

/* A pipeline runs the first passes of several programs, its stages, as one pass. They have the same
 * limits, and each receives what the one before it sends. Every other call acts on one stage alone,
 * which then receives whatever was last sent to it. */
typedef struct lb_pipeline lb_pipeline;

/* A large step flows through the stages in micro-batches of at least `micro_batch_rows`, or whole
 * if that is 0. A program can be a stage only once, and destroying it ends the pipeline. */
lb_pipeline *lb_pipeline_create(lb_program *const *stages, int32_t count, int32_t micro_batch_rows);
void lb_pipeline_destroy(lb_pipeline *pipeline);

/* These are lb_submit and lb_wait for the last stage, whose first pass follows the others'. */
bool lb_pipeline_submit(lb_pipeline *pipeline, const lb_batch *batch, lb_results results);
bool lb_pipeline_wait(lb_pipeline *pipeline);

/* Returns the memory that a stage sends through, which the caller may fill between steps. */
float *lb_program_outbox(const lb_program *stage);

/* Pages and state slots ---------------------------------------------------------------------- */

typedef enum { LB_PAGE, LB_SLOT } lb_cache_unit;

/* Copies a page or a state slot. An index of LB_NONE stands for `host`, whose bytes mean something
 * only to the same program on the same kernels. */
bool lb_copy(lb_program *program, int32_t unit, int32_t to, int32_t from, void *host, size_t size);

/* The expert cache --------------------------------------------------------------------------- */

/* A step needs an expert once for each op, however many rows choose it. One that fetches ahead, as
 * a large prefill does, counts only its bytes. */
typedef struct {
    int32_t experts, capacity; /* that are offloaded, and that the cache has room for */
    uint64_t hits, misses;
    uint64_t fetched_bytes;
} lb_expert_stats;

/* The figures are as of the last step that has ended, and zero if nothing is offloaded. */
lb_expert_stats lb_expert_cache_stats(const lb_program *program);

/* Each offloaded expert has a decayed count of its uses, by which it keeps its place in the cache.
 * They lie in an order that the program's graph decides. Writing them starts the figures above
 * again, and then fills the cache. */
bool lb_read_use_counts(lb_program *program, float *counts, size_t count);
bool lb_write_use_counts(lb_program *program, const float *counts, size_t count);

#pragma GCC visibility pop

#endif
