/* The sizes of all that the CUDA back end allocates. They are in plain C, so that memory can be
 * planned for a GPU before its library is built: cuda/layout.cu allocates by them, and cuda_meta.c
 * only adds them up. Creating a program on a GPU fails if its kernels want other sizes. */
#pragma once

#include "core/backend.h"
#include "core/formats.h"
#include "core/kv_formats.h"

enum {
    CUDA_ALIGNMENT = 256, /* of tensors, and of the arrays in scratch memory */
    CUDA_TILE_ROWS = 16,
    CUDA_TILE_COLUMNS = 256,
    CUDA_SAMPLER_BLOCKS = 32, /* that run at once, each with scratch rows of its own */
};

static inline size_t cuda_aligned(size_t bytes) { return round_up(bytes, CUDA_ALIGNMENT); }

static inline size_t cuda_floats(size_t rows, int width) {
    return cuda_aligned(rows * (size_t)width * sizeof(float));
}

static inline int buffer_width(const lb_program_spec *spec, int buffer) {
    return spec->buffers[buffer].width;
}

static inline int max_rows_of(const lb_program_spec *spec, const lb_op *op) {
    return is_selected(spec, op) ? spec->max_outputs : spec->max_rows;
}

/* Weights -------------------------------------------------------------------------------------- */

/* A matrix is whole tiles, in which each row takes whole words. Floats, and the types that have a
 * scale for each row, keep those scales after the last tile. */
static inline size_t cuda_tensor_bytes(const lb_shape *shape) {
    if (shape->is_vector) return cuda_floats(1, shape->columns);
    const size_t header = header_bytes(shape->type);
    const size_t in_tile =
        round_up(row_bytes(shape->type, CUDA_TILE_COLUMNS) - header, sizeof(uint32_t));
    size_t row = (size_t)ceil_div(shape->columns, CUDA_TILE_COLUMNS) * in_tile;
    if (is_float(shape->type) || header) row += sizeof(float);
    return cuda_aligned(round_up((size_t)shape->rows, CUDA_TILE_ROWS) * row);
}

/* Buffers, KV caches and states ---------------------------------------------------------------- */

static inline region_size cuda_buffer_region(const lb_program_spec *spec, int index) {
    const lb_buffer_spec buffer = spec->buffers[index];
    const int rows = buffer.selected ? spec->max_outputs : spec->max_rows;
    return working_region((size_t)rows * (size_t)buffer.width * sizeof(float));
}

/* Threads read eight dimensions of a head at once. */
static inline int cuda_padded_head_dim(int head_dim) { return ceil_div(head_dim, 8) * 8; }

/* Returns the bytes of one head's key, or of its value, with their scales. */
static inline size_t cuda_kv_bytes(int type, int head_dim) {
    const size_t codes = (size_t)(cuda_padded_head_dim(head_dim) * KV_BITS[type] / 8);
    if (type == LB_KV_F16) return codes;
    return codes + (size_t)(head_dim / BLOCK) * sizeof(half);
}

static inline region_size cuda_cache_region(const lb_program_spec *spec, int index) {
    const lb_cache_spec cache = spec->caches[index];
    size_t head = cuda_kv_bytes(cache.key_type, cache.head_dim);
    if (!cache.latent_dim) head += cuda_kv_bytes(cache.value_type, cache.head_dim);
    return cache_region(spec, cache.window, LB_PAGE_TOKENS * (size_t)cache.n_kv_heads * head);
}

/* The gated delta net pads its key dimension to whole vectors of four floats. */
static inline size_t cuda_state_floats(const lb_program_spec *spec, int index) {
    size_t floats = (size_t)spec->states[index].rows * (size_t)spec->states[index].columns;
    for (const lb_op *op = spec->ops; op < spec->ops + spec->op_count; op++) {
        if (op->kind != LB_GATED_DELTA_NET || op->state != index) continue;
        const size_t padded_keys = round_up((size_t)op->head_dim, 4);
        floats = size_max(floats, (size_t)buffer_width(spec, op->out[0]) * padded_keys);
    }
    return floats;
}

/* An op that writes to pages or state slots keeps its draft rows' inputs for a commit. */
static inline region_size cuda_saved_inputs_region(const lb_program_spec *spec, const lb_op *op) {
    return working_region(LB_MAX_DRAFTS * total_input_width(spec, op) * sizeof(float));
}

static inline region_size cuda_sampled_region(const lb_program_spec *spec) {
    return working_region((size_t)spec->max_outputs * sizeof(lb_sampled_token));
}

/* Attention ------------------------------------------------------------------------------------ */

enum {
    CUDA_KV_SPLIT = 256,         /* positions in a KV split, until the splits begin to double */
    CUDA_SPLITS_PER_OCTAVE = 32, /* between one doubling and the next */
    CUDA_FULLY_SPLIT_ROWS = 32,  /* that can keep a partial result for every split of a context */
    CUDA_PARTIAL_HEADER = 4,     /* floats before the sums of a partial result */
    CUDA_TASK_QUERIES = 32,      /* that share one reading of keys and values */
};

static inline int cuda_kv_splits(int context) {
    const int last = context - 1;
    int octave = 0;
    while (last >> octave >= 2 * CUDA_SPLITS_PER_OCTAVE * CUDA_KV_SPLIT) octave++;
    return octave * CUDA_SPLITS_PER_OCTAVE + (last >> octave) / CUDA_KV_SPLIT + 1;
}

/* Returns how many partial results a step can have for each query head. In a step that is not
 * split, each row has one, and each draft row up to two more. */
static inline int cuda_max_partials(const lb_program_spec *spec) {
    const int split = imin(spec->max_rows, CUDA_FULLY_SPLIT_ROWS) * cuda_kv_splits(spec->context);
    return imax(split, spec->max_rows + 2 * imin(spec->max_rows, LB_MAX_DRAFTS));
}

/* Returns the query heads for each KV head. */
static inline int gqa_group(const lb_program_spec *spec, const lb_op *op) {
    const lb_cache_spec cache = spec->caches[op->cache];
    return buffer_width(spec, op->in[0]) / (cache.n_kv_heads * cache.head_dim);
}

/* Returns the first attention op of the program that can share its schedule with `op`. */
static inline const lb_op *cuda_schedule_owner(const lb_program_spec *spec, const lb_op *op) {
    const lb_cache_spec cache = spec->caches[op->cache];
    for (const lb_op *other = spec->ops; other < op; other++) {
        if (other->kind != LB_ATTENTION || other->flags != op->flags) continue;
        const lb_cache_spec other_cache = spec->caches[other->cache];
        if (other_cache.window == cache.window && other_cache.first == cache.first &&
            gqa_group(spec, other) == gqa_group(spec, op))
            return other;
    }
    return op;
}

/* Scratch memory ------------------------------------------------------------------------------- */

/* A matmul takes its input as bytes for quantised weights, and as halves for floats. These are the
 * bytes of a row for each tile's columns. */
enum { CUDA_BYTE_RECORD = 320, CUDA_HALF_RECORD = 1088 };

typedef struct {
    size_t general; /* for the op that needs most */
    size_t byte_inputs, half_inputs;
} cuda_scratch;

static inline size_t cuda_encoded_bytes(size_t rows, const lb_shape *matrix) {
    const size_t record = is_float(matrix->type) ? CUDA_HALF_RECORD : CUDA_BYTE_RECORD;
    return rows * (size_t)ceil_div(matrix->columns, CUDA_TILE_COLUMNS) * record;
}

/* Returns the bytes of the sorted token-expert pairs, and of their groups. */
static inline size_t cuda_pair_sort_scratch(size_t pairs) {
    const size_t group = 3 * sizeof(int); /* expert, first and count */
    return cuda_aligned(pairs * sizeof(int)) + cuda_aligned(pairs * group);
}

static inline size_t cuda_head_matmul_scratch(const lb_program_spec *spec, const lb_op *op) {
    const lb_shape *stack = &op->weights[0]->shape;
    const size_t heads = (size_t)max_rows_of(spec, op) * (size_t)(stack->rows / op->head_dim);
    return cuda_pair_sort_scratch(heads) + cuda_aligned(cuda_encoded_bytes(heads, stack));
}

static inline size_t cuda_experts_scratch(const lb_program_spec *spec, const lb_op *op) {
    const lb_shape *down = &op->weights[2]->shape;
    const size_t active_experts = (size_t)(buffer_width(spec, op->in[1]) / 2);
    const size_t pairs = (size_t)max_rows_of(spec, op) * active_experts; /* token-expert pairs */
    const size_t gate_and_up = 2 * cuda_floats(pairs, down->columns);
    const size_t down_inputs = cuda_aligned(cuda_encoded_bytes(pairs, down));
    const size_t results = cuda_floats(pairs, buffer_width(spec, op->out[0]));
    return cuda_pair_sort_scratch(pairs) + gate_and_up + down_inputs + results;
}

static inline size_t cuda_attention_scratch(const lb_program_spec *spec, const lb_op *op) {
    const lb_cache_spec cache = spec->caches[op->cache];
    const int width = buffer_width(spec, op->in[0]);
    const size_t heads = (size_t)(width / cache.head_dim);
    const size_t partials = cuda_floats((size_t)cuda_max_partials(spec) * heads,
                                        CUDA_PARTIAL_HEADER + cuda_padded_head_dim(cache.head_dim));
    if (cache.key_type == LB_KV_F16) return partials;
    const size_t rotated_queries = cuda_floats((size_t)spec->max_rows, width);
    return partials + rotated_queries;
}

static inline size_t cuda_op_scratch(const lb_program_spec *spec, const lb_op *op) {
    const int rows = max_rows_of(spec, op);
    switch (op->kind) {
    case LB_GLU: return 2 * cuda_floats((size_t)rows, buffer_width(spec, op->out[0]));
    case LB_EXPERTS: return cuda_experts_scratch(spec, op);
    case LB_HEAD_MATMUL: return cuda_head_matmul_scratch(spec, op);
    case LB_PAIR_SCORES: { /* the predecessors and the candidates, and their rows of the tables */
        const size_t tokens = (size_t)rows * (size_t)(buffer_width(spec, op->in[0]) / 2);
        return 2 * (cuda_aligned(tokens * sizeof(int)) +
                    cuda_floats(tokens, buffer_width(spec, op->in[1])));
    }
    case LB_ATTENTION: return cuda_attention_scratch(spec, op);
    case LB_SALIENCE: { /* a score for each row, head and position */
        const int heads = buffer_width(spec, op->in[0]) / spec->caches[op->cache].head_dim;
        return cuda_floats((size_t)rows * (size_t)heads, spec->context);
    }
    case LB_RANK_BLOCKS: { /* a mean key for each block */
        const lb_cache_spec cache = spec->caches[op->cache];
        return cuda_floats((size_t)(cache.n_kv_heads * cache.head_dim),
                           ceil_div(spec->context, LB_BLOCK_TOKENS));
    }
    case LB_SAMPLE: { /* adjusted logits, and a list of tokens that is as large */
        const size_t blocks = (size_t)imin(rows, CUDA_SAMPLER_BLOCKS);
        return 2 * cuda_floats(blocks, buffer_width(spec, op->in[0]));
    }
    default: return 0;
    }
}

/* Returns how many of the op's weights, from the first on, are multiplied by in[0]. */
static inline int matrices_of_input(const lb_op *op) {
    if (op->kind == LB_GLU || op->kind == LB_EXPERTS) return 2;
    if (op->kind != LB_MATMUL) return 0;
    int count = 0;
    while (count < LB_OPERANDS && op->weights[count]) count++;
    return count;
}

static inline cuda_scratch cuda_scratch_for(const lb_program_spec *spec) {
    cuda_scratch scratch = {0, 0, 0};
    for (const lb_op *op = spec->ops; op < spec->ops + spec->op_count; op++) {
        scratch.general = size_max(scratch.general, cuda_op_scratch(spec, op));
        for (int i = 0; i < matrices_of_input(op); i++) {
            const lb_shape *matrix = &op->weights[i]->shape;
            size_t *inputs = is_float(matrix->type) ? &scratch.half_inputs : &scratch.byte_inputs;
            *inputs = size_max(*inputs, cuda_encoded_bytes((size_t)max_rows_of(spec, op), matrix));
        }
    }
    return scratch;
}

/* The arena, which carries a step to the device ------------------------------------------------ */

/* These are upper bounds on structs of the back end, to which cuda/step.cu holds them. */
enum {
    CUDA_SCAN_BYTES = 24,
    CUDA_SCAN_ROW_BYTES = 8,
    CUDA_ROW_RANGE_BYTES = 24,
    CUDA_TASK_BYTES = 20
};

enum {
    CUDA_ARENA_PADDING = 128, /* covers the alignment of a few arrays, and a header before them */
    CUDA_USUAL_BIASES = 4096, /* for each output row; one row more may bias the whole vocabulary */
};

static inline size_t cuda_schedule_bytes(const lb_program_spec *spec, const lb_op *op) {
    const size_t ranges = (size_t)(cuda_max_partials(spec) + 2 * spec->max_rows);
    const size_t tasks = ranges * (size_t)(gqa_group(spec, op) / CUDA_TASK_QUERIES + 2);
    return (size_t)spec->max_rows * CUDA_ROW_RANGE_BYTES + tasks * CUDA_TASK_BYTES +
           CUDA_ARENA_PADDING;
}

static inline size_t cuda_arena_bytes(const lb_program *program) {
    const lb_program_spec *spec = &program->spec;
    size_t vocabulary = 0;
    size_t input_width = 0;
    for (int i = 0; i < spec->pass_count; i++) {
        vocabulary = size_max(vocabulary, (size_t)program->passes[i].logits);
        input_width = size_max(input_width, (size_t)program->passes[i].input_width);
    }

    /* Each row may be a sequence of its own, with a whole page table. */
    const size_t page_table = sizeof(int) * (size_t)ceil_div(spec->context, LB_PAGE_TOKENS);
    const size_t per_row = sizeof(lb_row) + sizeof(row_place) + input_width * sizeof(float) +
                           sizeof(lb_sequence) + page_table + CUDA_SCAN_BYTES +
                           CUDA_SCAN_ROW_BYTES + CUDA_ARENA_PADDING;

    const size_t bias = sizeof(int) + sizeof(float);
    const size_t usual_biases = bias * (size_t)imin((int)vocabulary, CUDA_USUAL_BIASES);
    const size_t history = sizeof(int) * (size_t)spec->context;
    const size_t mask = vocabulary / 8;
    const size_t per_output = history + mask + usual_biases + CUDA_ARENA_PADDING;

    const size_t draft_paths = LB_MAX_DRAFTS * LB_MAX_DRAFTS * CUDA_SCAN_ROW_BYTES;
    size_t bytes = (size_t)spec->max_rows * per_row + (size_t)spec->max_outputs * per_output +
                   bias * vocabulary + draft_paths;
    for (const lb_op *op = spec->ops; op < spec->ops + spec->op_count; op++)
        if (op->kind == LB_ATTENTION && cuda_schedule_owner(spec, op) == op)
            bytes += cuda_schedule_bytes(spec, op);
    return bytes;
}
