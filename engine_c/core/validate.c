/* Proves, once, that no op of a program can read or write outside its operands. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/kv_formats.h"
#include "core/program.h"

enum { KV_BLOCK_DIM = 32 }; /* values that share a scale in a quantised KV cache */

typedef struct {
    int inputs, outputs, weights;
    int flags; /* those that the op may have */
    bool vector_weights, cache, state, activates;
} signature;

static const signature SIGNATURES[LB_OP_COUNT] = {
    [LB_EMBED] = {.outputs = 1, .weights = 1},
    [LB_RMS_NORM] = {.inputs = 1, .outputs = 1, .weights = 1, .vector_weights = true},
    [LB_LAYER_NORM] = {.inputs = 1, .outputs = 1, .weights = 2, .vector_weights = true},
    [LB_MATMUL] = {.inputs = 1, .outputs = 1, .weights = 1, .flags = LB_ACCUMULATE},
    [LB_GLU] = {.inputs = 1, .outputs = 1, .weights = 2, .activates = true},
    [LB_ROUTE] = {.inputs = 1,
                  .outputs = 1,
                  .weights = 2,
                  .flags = LB_NORMALIZE,
                  .vector_weights = true,
                  .activates = true},
    [LB_EXPERTS] = {.inputs = 2,
                    .outputs = 1,
                    .weights = 3,
                    .flags = LB_ACCUMULATE | LB_CLAMPED,
                    .activates = true},
    [LB_HEAD_MATMUL] = {.inputs = 1, .outputs = 1, .weights = 1},
    [LB_TOP_K] = {.inputs = 1, .outputs = 1},
    [LB_PAIR_SCORES] = {.inputs = 2, .outputs = 1, .weights = 2},
    [LB_SLICE] = {.inputs = 1, .outputs = 1},
    [LB_CONCAT] = {.inputs = 2, .outputs = 1},
    [LB_ADD] = {.inputs = 1, .outputs = 1},
    [LB_BIAS] = {.outputs = 1, .weights = 1, .vector_weights = true, .activates = true},
    [LB_SCALE] = {.outputs = 1, .weights = 1, .vector_weights = true},
    [LB_MUL_ACT] = {.inputs = 1, .outputs = 1, .activates = true},
    [LB_SOFTCAP] = {.outputs = 1},
    [LB_CLAMP] = {.inputs = 1, .outputs = 1, .weights = 1, .vector_weights = true},
    [LB_POSITION_SCALE] = {.outputs = 1},
    [LB_ROPE_ANGLES] = {.outputs = 1, .weights = 1, .vector_weights = true},
    [LB_ROPE] = {.inputs = 1, .outputs = 1, .flags = LB_INTERLEAVED},
    [LB_STORE_KV] = {.inputs = 1, .cache = true},
    [LB_ATTENTION] = {.inputs = 1,
                      .outputs = 1,
                      .flags = LB_NON_CAUSAL | LB_WHOLE_IMAGES,
                      .vector_weights = true,
                      .cache = true},
    [LB_RANK_BLOCKS] = {.inputs = 1, .outputs = 1, .cache = true},
    [LB_SALIENCE] = {.inputs = 1, .outputs = 1, .flags = LB_ACCUMULATE, .cache = true},
    [LB_CONV] = {.inputs = 1,
                 .outputs = 1,
                 .weights = 1,
                 .vector_weights = true,
                 .state = true,
                 .activates = true},
    [LB_DYNAMIC_CONV] = {.inputs = 2, .outputs = 1, .weights = 1, .vector_weights = true},
    [LB_GATED_DELTA_NET] = {.inputs = 3,
                            .outputs = 1,
                            .weights = 2,
                            .flags = LB_TILED_KEY_HEADS,
                            .vector_weights = true,
                            .state = true},
    [LB_READ_STATE] = {.outputs = 1, .state = true},
    [LB_SELECT] = {.inputs = 1, .outputs = 1},
    [LB_SAMPLE] = {.inputs = 1},
    [LB_INPUT] = {.outputs = 1, .flags = LB_OVERLAY | LB_ACCUMULATE},
    [LB_OUTPUT] = {.inputs = 1},
    [LB_SEND] = {.inputs = 1},
    [LB_RECEIVE] = {.outputs = 1},
};

typedef struct {
    const lb_device *device;
    const lb_program_spec *spec;
    const lb_pass_spec *pass; /* the one that is being checked */
    bool *buffer_written;     /* in this pass */
    bool *cache_written;      /* in this pass or an earlier one */
} checker;

/* Returns the kind's signature, with the optional operands that this op has. */
static signature signature_of(const lb_op *op) {
    signature s = SIGNATURES[op->kind];
    if (op->kind == LB_MATMUL) {
        while (s.weights < LB_OPERANDS && op->weights[s.weights]) s.weights++;
        s.outputs = s.weights;
    }
    if ((op->kind == LB_ATTENTION || op->kind == LB_STORE_KV) && op->in[1] != LB_NONE) s.inputs++;
    const bool may_have_one_more =
        op->kind == LB_ATTENTION || op->kind == LB_EXPERTS || op->kind == LB_ROPE_ANGLES;
    if (may_have_one_more && op->weights[s.weights]) s.weights++;
    return s;
}

static bool allows_activation(const lb_op *op, signature s) {
    if (!s.activates) return op->activation == LB_IDENTITY;
    if (op->activation == LB_SOFTMAX) return op->kind == LB_ROUTE;
    return in_range(op->activation, LB_SOFTMAX);
}

static bool check_operands(const checker *c, const lb_op *op) {
    REQUIRE(in_range(op->kind, LB_OP_COUNT), "unknown kind %d", op->kind);
    const signature wanted = signature_of(op);
    REQUIRE(!(op->flags & ~wanted.flags), "flags %d do not apply", op->flags);
    REQUIRE(wanted.cache ? in_range(op->cache, c->spec->cache_count) : op->cache == LB_NONE,
            "cannot use cache %d", op->cache);
    REQUIRE(wanted.state ? in_range(op->state, c->spec->state_count) : op->state == LB_NONE,
            "cannot use state %d", op->state);
    REQUIRE(allows_activation(op, wanted), "activation %d does not apply", op->activation);
    REQUIRE(isfinite(op->scalar), "its scalar is not finite");

    const int buffers = c->spec->buffer_count;
    for (int i = 0; i < LB_OPERANDS; i++) {
        const int in = op->in[i];
        const int out = op->out[i];
        const lb_tensor *weight = op->weights[i];
        REQUIRE(i < wanted.inputs ? in_range(in, buffers) : in == LB_NONE, "bad input %d", i);
        REQUIRE(i < wanted.outputs ? in_range(out, buffers) : out == LB_NONE, "bad output %d", i);
        REQUIRE((i < wanted.weights) == (weight != NULL), "takes %d weights", wanted.weights);
        REQUIRE(!weight || weight->device == c->device, "weight %d is on another device", i);
        const bool is_vector =
            wanted.vector_weights || (op->kind == LB_EXPERTS && i == EXPERT_BIASES);
        REQUIRE(!weight || weight->shape.is_vector == is_vector, "weight %d must be a %s", i,
                is_vector ? "vector" : "matrix");
        REQUIRE(!weight || !weight->shape.is_offloaded || op->kind == LB_EXPERTS,
                "weight %d is offloaded, which only experts can be", i);
        REQUIRE(in == LB_NONE || c->buffer_written[in], "input %d is never written", i);
        if (out == LB_NONE) continue;
        REQUIRE(!updates_in_place(op) || c->buffer_written[out],
                "updates output %d before it is written", i);
        for (int j = 0; j < LB_OPERANDS; j++)
            REQUIRE(out != op->in[j] && (j == i || out != op->out[j]), "output %d is aliased", i);
    }
    return true;
}

static bool check_buffer(const checker *c, int buffer, int width, bool selected) {
    const lb_buffer_spec *found = &c->spec->buffers[buffer];
    REQUIRE(found->width == width, "buffer %d is %d wide, not %d", buffer, found->width, width);
    REQUIRE(found->selected == selected, "buffer %d must hold %s rows", buffer,
            selected ? "the output" : "all");
    return true;
}

static int width_of(const checker *c, int buffer) { return c->spec->buffers[buffer].width; }

static bool check_state(const checker *c, const lb_op *op, int64_t rows, int columns) {
    const lb_state_spec found = c->spec->states[op->state];
    REQUIRE(found.rows == rows && found.columns == columns, "state %d has another shape",
            op->state);
    return true;
}

static bool check_experts(const checker *c, const lb_op *op, lb_buffer_spec in) {
    const lb_shape gate = op->weights[0]->shape;
    const lb_shape up = op->weights[1]->shape;
    const lb_shape down = op->weights[2]->shape;
    const int inner = down.columns;
    const int count = expert_count(op);
    const int route = width_of(c, op->in[1]); /* the active experts, then their weights */
    REQUIRE(gate.rows % inner == 0 && up.rows == gate.rows && up.columns == gate.columns &&
                down.rows % count == 0 && route % 2 == 0 &&
                route / 2 <= imin(count, MAX_ACTIVE_EXPERTS),
            "its matrices and route are not of the same experts");
    REQUIRE(inner % EXPERT_ALIGNMENT == 0 && down.rows / count % EXPERT_ALIGNMENT == 0,
            "an expert's sides must be multiples of %d", EXPERT_ALIGNMENT);
    REQUIRE(up.is_offloaded == gate.is_offloaded && down.is_offloaded == gate.is_offloaded,
            "its matrices must be offloaded together");
    const lb_tensor *biases = op->weights[EXPERT_BIASES];
    const int rows = gate.rows + up.rows + down.rows;
    REQUIRE(!biases || biases->shape.columns == rows, "it takes %d biases, not %d", rows,
            biases->shape.columns);
    REQUIRE(!(op->flags & LB_CLAMPED) || op->scalar > 0, "its limit must be above 0");
    return check_buffer(c, op->in[0], gate.columns, in.selected) &&
           check_buffer(c, op->in[1], route, in.selected) &&
           check_buffer(c, op->out[0], down.rows / count, in.selected);
}

/* Checks that a buffer's row is whole heads of the op's `head_dim`. */
static bool check_heads(const lb_op *op, int width) {
    REQUIRE(op->head_dim > 0 && width % op->head_dim == 0, "%d values are not heads of %d", width,
            op->head_dim);
    return true;
}

static bool check_head_matmul(const checker *c, const lb_op *op, lb_buffer_spec in) {
    const lb_shape stack = op->weights[0]->shape;
    if (!check_heads(op, stack.rows)) return false;
    REQUIRE(op->head_dim % EXPERT_ALIGNMENT == 0,
            "a matrix's rows must be a multiple of %d, not %d", EXPERT_ALIGNMENT, op->head_dim);
    const int heads = stack.rows / op->head_dim;
    REQUIRE(heads <= MAX_ACTIVE_EXPERTS, "it takes at most %d heads", MAX_ACTIVE_EXPERTS);
    return check_buffer(c, op->in[0], heads * stack.columns, in.selected) &&
           check_buffer(c, op->out[0], stack.rows, in.selected);
}

static bool check_pair_scores(const checker *c, const lb_op *op, lb_buffer_spec in) {
    const lb_shape predecessors = op->weights[0]->shape;
    const lb_shape successors = op->weights[1]->shape;
    const int k = in.width / 2;
    REQUIRE(predecessors.rows == successors.rows && predecessors.columns == successors.columns,
            "its two tables have different shapes");
    REQUIRE(k <= MAX_TOP_K, "it takes at most %d candidates", MAX_TOP_K);
    return check_buffer(c, op->in[0], 2 * k, true) &&
           check_buffer(c, op->in[1], successors.columns, true) &&
           check_buffer(c, op->out[0], k + k * k, true);
}

static bool check_slice(const checker *c, const lb_op *op, lb_buffer_spec in, lb_buffer_spec out) {
    if (!check_heads(op, in.width)) return false;
    const int heads = in.width / op->head_dim;
    const int width = out.width / heads;
    REQUIRE(in_range(op->offset, op->head_dim - width + 1), "cannot take %d values from %d of %d",
            width, op->offset, op->head_dim);
    return check_buffer(c, op->out[0], heads * width, in.selected);
}

static bool check_concat(const checker *c, const lb_op *op, lb_buffer_spec in, lb_buffer_spec out) {
    if (!check_heads(op, out.width)) return false;
    const int heads = out.width / op->head_dim;
    REQUIRE(in.width % heads == 0, "%d values are not %d heads", in.width, heads);
    return check_buffer(c, op->in[0], in.width, out.selected) &&
           check_buffer(c, op->in[1], out.width - in.width, out.selected);
}

static bool check_delta_net(const checker *c, const lb_op *op, lb_buffer_spec in) {
    const int heads = op->weights[0]->shape.columns;
    const int values = width_of(c, op->out[0]);
    const int keys = (in.width - values) / 2;
    REQUIRE(op->head_dim > 0 && op->head_dim <= MAX_HEAD_DIM && keys > 0 &&
                keys % op->head_dim == 0 && heads % (keys / op->head_dim) == 0 &&
                values % heads == 0 && op->weights[1]->shape.columns == heads,
            "its queries, keys and values do not make %d heads", heads);
    return check_buffer(c, op->in[0], 2 * keys + values, false) &&
           check_buffer(c, op->in[1], heads, false) && check_buffer(c, op->in[2], heads, false) &&
           check_buffer(c, op->out[0], values, false) &&
           check_state(c, op, (int64_t)heads * op->head_dim, values / heads);
}

/* Checks an op that multiplies queries by the keys of a KV cache. */
static bool check_queries(const checker *c, const lb_op *op, lb_buffer_spec in) {
    const lb_cache_spec cache = c->spec->caches[op->cache];
    const int kv_width = cache.n_kv_heads * cache.head_dim;
    const int context = c->spec->context;
    REQUIRE(c->cache_written[op->cache], "cache %d is never written", op->cache);
    REQUIRE(in.width % kv_width == 0, "%d queries cannot share %d keys", in.width, kv_width);
    REQUIRE(op->kind == LB_ATTENTION ||
                (cache.key_type == LB_KV_F16 && !cache.window && !cache.first),
            "it needs every key of the past, as F16");
    if (op->kind == LB_SALIENCE)
        return check_buffer(c, op->in[0], in.width, true) &&
               check_buffer(c, op->out[0], context, true);

    const int mask = op->kind == LB_ATTENTION ? op->in[1] : op->out[0];
    const int heads = in.width / cache.head_dim;
    const int blocks = ceil_div(context, LB_BLOCK_TOKENS);
    REQUIRE(mask == LB_NONE || heads <= MAX_WIDTH / blocks, "its mask would be too wide");
    const lb_tensor *sinks = op->weights[0];
    REQUIRE(!sinks || sinks->shape.columns == heads, "it takes %d sinks, not %d", heads,
            sinks->shape.columns);
    return check_buffer(c, op->in[0], in.width, false) &&
           (mask == LB_NONE || check_buffer(c, mask, heads * blocks, false)) &&
           (op->kind != LB_ATTENTION ||
            check_buffer(c, op->out[0], heads * value_dim_of(cache), false));
}

static bool check_conv(const checker *c, const lb_op *op, lb_buffer_spec in) {
    const int columns = op->weights[0]->shape.columns;
    const int taps = columns / in.width;
    REQUIRE(columns % in.width == 0 && taps >= 2 && taps <= MAX_TAPS, "it takes 2 to %d taps",
            MAX_TAPS);
    return check_buffer(c, op->in[0], in.width, false) &&
           check_buffer(c, op->out[0], in.width, false) && check_state(c, op, taps - 1, in.width);
}

static bool check_dynamic_conv(const checker *c, const lb_op *op, lb_buffer_spec in) {
    const int columns = op->weights[0]->shape.columns;
    const int taps = columns / in.width;
    REQUIRE(columns % in.width == 0 && taps <= MAX_TAPS, "it takes 1 to %d taps", MAX_TAPS);
    const int groups = width_of(c, op->in[1]) / taps;
    REQUIRE(groups > 0 && in.width % groups == 0, "%d channels are not %d groups", in.width,
            groups);
    return check_buffer(c, op->in[0], in.width, false) &&
           check_buffer(c, op->in[1], taps * groups, false) &&
           check_buffer(c, op->out[0], in.width, false);
}

static bool check_matmuls(const checker *c, const lb_op *op, lb_buffer_spec in) {
    for (int i = 0; i < LB_OPERANDS && op->weights[i]; i++) {
        const lb_shape *shape = &op->weights[i]->shape;
        const int out = op->kind == LB_GLU ? op->out[0] : op->out[i];
        if (!check_buffer(c, op->in[0], shape->columns, in.selected) ||
            !check_buffer(c, out, shape->rows, in.selected))
            return false;
    }
    return true;
}

static bool check_store_kv(const checker *c, const lb_op *op) {
    const lb_cache_spec cache = c->spec->caches[op->cache];
    const int width = cache.n_kv_heads * cache.head_dim;
    const bool has_values = op->in[1] != LB_NONE;
    REQUIRE(has_values == !cache.latent_dim, "cache %d takes %s", op->cache,
            cache.latent_dim ? "keys alone" : "keys and values");
    return check_buffer(c, op->in[0], width, false) &&
           (!has_values || check_buffer(c, op->in[1], width, false));
}

static bool check_hand_over(const checker *c, const lb_op *op, int buffer) {
    REQUIRE(c->pass == c->spec->passes, "only a first pass can be part of a pipeline");
    REQUIRE(in_range(op->offset, MAX_WIDTH), "a value cannot be handed over at %d", op->offset);
    return check_buffer(c, buffer, width_of(c, buffer), false);
}

static lb_buffer_spec buffer_or_empty(const checker *c, int buffer) {
    return buffer == LB_NONE ? (lb_buffer_spec){0} : c->spec->buffers[buffer];
}

static bool check_shapes(const checker *c, const lb_op *op) {
    const lb_buffer_spec in = buffer_or_empty(c, op->in[0]);
    const lb_buffer_spec out = buffer_or_empty(c, op->out[0]);
    const int columns = op->weights[0] ? op->weights[0]->shape.columns : 0;

    switch ((lb_op_kind)op->kind) {
    case LB_EMBED: return check_buffer(c, op->out[0], columns, false);
    case LB_POSITION_SCALE:
        REQUIRE(op->period > 0, "its period must be above 0");
        return check_buffer(c, op->out[0], out.width, false);
    case LB_ROPE_ANGLES:
        REQUIRE(in_range(op->offset, MAX_CONTEXT), "positions cannot be offset by %d", op->offset);
        REQUIRE(!op->weights[1] || op->weights[1]->shape.columns == columns, "it takes %d axes",
                columns);
        return check_buffer(c, op->out[0], 2 * columns, false);
    case LB_LAYER_NORM:
        REQUIRE(op->weights[1]->shape.columns == columns, "it takes %d biases", columns);
        return check_buffer(c, op->in[0], columns, out.selected) &&
               check_buffer(c, op->out[0], columns, out.selected);
    case LB_RMS_NORM:
        REQUIRE(in.width % columns == 0, "%d values are not groups of %d", in.width, columns);
        return check_buffer(c, op->out[0], in.width, in.selected);
    case LB_ROUTE:
        REQUIRE(op->weights[1]->shape.columns == columns && out.width % 2 == 0 &&
                    out.width / 2 <= columns,
                "cannot route to %d of %d", out.width / 2, columns);
        return check_buffer(c, op->in[0], columns, out.selected);
    case LB_EXPERTS: return check_experts(c, op, in);
    case LB_HEAD_MATMUL: return check_head_matmul(c, op, in);
    case LB_TOP_K:
        REQUIRE(out.width % 2 == 0 && out.width / 2 <= imin(in.width, MAX_TOP_K),
                "cannot take the best %d of %d", out.width / 2, in.width);
        return check_buffer(c, op->out[0], out.width, in.selected);
    case LB_PAIR_SCORES: return check_pair_scores(c, op, in);
    case LB_SLICE: return check_slice(c, op, in, out);
    case LB_CONCAT: return check_concat(c, op, in, out);
    case LB_ADD: return check_buffer(c, op->out[0], in.width, in.selected);
    case LB_BIAS: return check_buffer(c, op->out[0], columns, out.selected);
    case LB_SCALE: REQUIRE(columns == 1, "it takes one value, not %d", columns); return true;
    case LB_MUL_ACT:
        REQUIRE(out.width % in.width == 0, "%d gates do not fit %d values", in.width, out.width);
        return check_buffer(c, op->out[0], out.width, in.selected);
    case LB_SOFTCAP: REQUIRE(op->scalar > 0, "its cap must be above 0"); return true;
    case LB_CLAMP:
        REQUIRE(columns == 2, "it takes two bounds, not %d", columns);
        return check_buffer(c, op->out[0], in.width, in.selected);
    case LB_CONV: return check_conv(c, op, in);
    case LB_DYNAMIC_CONV: return check_dynamic_conv(c, op, in);
    case LB_GATED_DELTA_NET: return check_delta_net(c, op, in);
    case LB_READ_STATE:
        return check_buffer(c, op->out[0], out.width, false) && check_state(c, op, 1, out.width);
    case LB_MATMUL:
    case LB_GLU: return check_matmuls(c, op, in);
    case LB_ROPE:
        REQUIRE(in.width % 2 == 0 && op->head_dim >= in.width && out.width % op->head_dim == 0,
                "cannot rotate %d values in heads of %d", in.width, op->head_dim);
        return check_buffer(c, op->out[0], out.width, in.selected);
    case LB_STORE_KV: return check_store_kv(c, op);
    case LB_ATTENTION:
    case LB_RANK_BLOCKS:
    case LB_SALIENCE: return check_queries(c, op, in);
    case LB_SELECT:
        return check_buffer(c, op->in[0], in.width, false) &&
               check_buffer(c, op->out[0], in.width, true);
    case LB_SAMPLE: return check_buffer(c, op->in[0], in.width, true);
    case LB_INPUT:
        REQUIRE(in_range(c->pass->input_width, MAX_WIDTH + 1) &&
                    in_range(op->offset, c->pass->input_width - out.width + 1),
                "cannot take %d values from %d of %d", out.width, op->offset, c->pass->input_width);
        return check_buffer(c, op->out[0], out.width, false);
    case LB_OUTPUT: return check_buffer(c, op->in[0], c->pass->output_width, true);
    case LB_SEND: return check_hand_over(c, op, op->in[0]);
    case LB_RECEIVE: return check_hand_over(c, op, op->out[0]);
    case LB_OP_COUNT: break;
    }
    return false;
}

static bool check_op(const checker *c, const lb_op *op, bool is_last) {
    if (!check_operands(c, op) || !check_shapes(c, op)) return false;
    REQUIRE(is_last || (op->kind != LB_SAMPLE && op->kind != LB_OUTPUT), "it must end its pass");
    return true;
}

/* Puts the op's index and name before the error that it caused. */
static bool blame_op(int index, const lb_op *op) {
    char reason[160];
    snprintf(reason, sizeof reason, "%s", lb_error());
    return fail("op %d (%s): %s", index, op->name ? op->name : "unnamed", reason);
}

static bool check_pass(checker *c, int pass_index, int first_op) {
    c->pass = &c->spec->passes[pass_index];
    memset(c->buffer_written, 0, (size_t)c->spec->buffer_count * sizeof(bool));
    const int last_op = first_op + c->pass->op_count - 1;
    bool reads_inputs = false;
    for (int index = first_op; index <= last_op; index++) {
        const lb_op *op = &c->spec->ops[index];
        if (!check_op(c, op, index == last_op)) return blame_op(index, op);
        for (int i = 0; i < LB_OPERANDS; i++)
            if (op->out[i] != LB_NONE) c->buffer_written[op->out[i]] = true;
        if (op->kind == LB_STORE_KV) c->cache_written[op->cache] = true;
        if (op->kind == LB_INPUT) reads_inputs = true;
    }
    REQUIRE(reads_inputs || !c->pass->input_width, "pass %d declares inputs that it never reads",
            pass_index);
    REQUIRE(c->spec->ops[last_op].kind == LB_OUTPUT || !c->pass->output_width,
            "pass %d declares outputs that it never returns", pass_index);
    return true;
}

static bool check_passes(checker *c) {
    int first_op = 0;
    for (int i = 0; i < c->spec->pass_count; i++) {
        const int count = c->spec->passes[i].op_count;
        REQUIRE(count >= 1 && count <= c->spec->op_count - first_op, "pass %d cannot have %d ops",
                i, count);
        if (!check_pass(c, i, first_op)) return false;
        first_op += count;
    }
    REQUIRE(first_op == c->spec->op_count, "op %d is in no pass", first_op);
    return true;
}

static bool check_size(const char *what, int value, int limit) {
    REQUIRE(value >= 1 && value <= limit, "%s must be 1 to %d, not %d", what, limit, value);
    return true;
}

static bool check_cache(lb_cache_spec cache) {
    REQUIRE(in_range(cache.key_type, LB_KV_TYPE_COUNT) &&
                in_range(cache.value_type, LB_KV_TYPE_COUNT),
            "unknown cache type");
    REQUIRE((!is_quantized_kv(cache.key_type) && !is_quantized_kv(cache.value_type)) ||
                cache.head_dim % KV_BLOCK_DIM == 0,
            "a quantised cache needs heads that are a multiple of 32 wide, not %d", cache.head_dim);
    REQUIRE(in_range(cache.window, MAX_CONTEXT + 1) && in_range(cache.first, MAX_CONTEXT),
            "a cache cannot have a window of %d from %d", cache.window, cache.first);
    REQUIRE(cache.latent_dim >= 0 && cache.latent_dim <= imax(0, cache.head_dim) &&
                cache.latent_dim % KV_BLOCK_DIM == 0,
            "a latent must be a multiple of 32 wide and fit a head of %d, not %d", cache.head_dim,
            cache.latent_dim);
    REQUIRE(!cache.latent_dim || cache.key_type == cache.value_type,
            "a latent cache has only one type");
    REQUIRE(!cache.latent_dim || cache.key_type != LB_KV_F32, "a latent cache cannot be F32");
    return check_size("a head's size", cache.head_dim, MAX_HEAD_DIM) &&
           check_size("the number of KV heads", cache.n_kv_heads, MAX_WIDTH / MAX_HEAD_DIM);
}

static bool check_sizes(const lb_program_spec *spec) {
    REQUIRE(in_range(spec->cache_count, MAX_ITEMS) && in_range(spec->state_count, MAX_ITEMS),
            "cannot hold %d caches and %d states", spec->cache_count, spec->state_count);
    bool valid = check_size("the number of ops", spec->op_count, MAX_ITEMS) &&
                 check_size("the number of passes", spec->pass_count, MAX_PASSES) &&
                 check_size("the number of buffers", spec->buffer_count, MAX_ITEMS) &&
                 check_size("rows in a step", spec->max_rows, MAX_ROWS) &&
                 check_size("outputs in a step", spec->max_outputs, spec->max_rows) &&
                 check_size("the context", spec->context, MAX_CONTEXT) &&
                 check_size("the number of pages", spec->pages, MAX_PAGES) &&
                 check_size("the number of slots", spec->slots, MAX_SLOTS);
    for (int i = 0; valid && i < spec->buffer_count; i++)
        valid = check_size("a buffer's width", spec->buffers[i].width, MAX_WIDTH);
    for (int i = 0; valid && i < spec->cache_count; i++) valid = check_cache(spec->caches[i]);
    for (int i = 0; valid && i < spec->state_count; i++)
        valid = check_size("a state's rows", spec->states[i].rows, MAX_WIDTH) &&
                check_size("a state's columns", spec->states[i].columns, MAX_WIDTH);
    return valid;
}

bool validate_program(const lb_device *device, const lb_program_spec *spec) {
    if (!check_sizes(spec)) return false;
    bool *written = new_array((size_t)(spec->buffer_count + spec->cache_count), sizeof(bool));
    if (!written) return false;
    checker c = {.device = device,
                 .spec = spec,
                 .buffer_written = written,
                 .cache_written = written + spec->buffer_count};
    const bool valid = check_passes(&c);
    free(written);
    return valid;
}
