/* One op's view of a step. An op launches kernels that depend on the step's shape alone. */
#pragma once

#include <optional>
#include <set>

#include "cuda/dataflow.cuh"
#include "cuda/program.cuh"

/* A timeline has an event before a step's first launch, and one after each launch. */
struct Timeline {
    std::vector<Event> events;
    std::vector<lb_launch> launches;

    /* An external event stays in a captured graph, as a node of its own. */
    void mark(const Gpu &gpu) {
        events.push_back(timing_event());
        must(cudaEventRecordWithFlags(events.back().get(), gpu.stream(), cudaEventRecordExternal));
    }
};

/* A value is what a buffer holds from its producer's turn until it is next written. */
struct Value {
    const lb_op *producer = nullptr;
    int buffer = LB_NONE;

    bool operator==(Value other) const {
        return producer == other.producer && buffer == other.buffer;
    }
};

/* Room for a value in one form. */
struct Encoding {
    uint8_t *data = nullptr;
    bool is_filled = false;
    Value value = {};
};

/* What the program's encodings of one form hold. */
struct EncodedValues {
    Encoding held[CUDA_ENCODINGS];
    int last_used = 0;
};

/* The ops of one step share this state. */
struct Progress {
    bool is_dry_run = false;          /* a dry run, which checks limits and launches nothing */
    Timeline *timeline = nullptr;     /* if the step is profiled */
    std::set<const lb_op *> absorbed; /* the ops whose work an earlier op's launch has done */
    EncodedValues encoded[FORMS];
};

constexpr int MAX_GRID_ROWS = 65535; /* CUDA's limit on a grid's second dimension */
constexpr int VALUE_THREADS = 256;   /* the most in a block of for_values */

template <class F> __global__ void for_values(int width, F f) {
    const int column = block_id() * thread_count() + thread_id();
    if (column < width) f((int)blockIdx.y, column);
}

struct Call {
    Program &program;
    const lb_op &op;
    const Step &step;
    Progress &progress;
    Rows in[LB_OPERANDS] = {}, out[LB_OPERANDS] = {};
    int rows; /* all the step's, or its outputs */
    size_t scratch_used = 0;

    Call(Program &program, const lb_op &op, const Step &step, Progress &progress);

    bool may_fuse() const;

    /* Returns the next op that is still to run, if it may be fused with this one. */
    std::optional<Call> next() const;
    std::optional<Call> next(lb_op_kind kind) const {
        std::optional<Call> later = next();
        return later && later->op.kind == kind ? later : std::nullopt;
    }

    /* Notes that this op's launches do the work of a later op too. */
    void absorb(const Call &later) const { progress.absorbed.insert(&later.op); }

    const KvCache &cache() const { return program.caches[op.cache]; }
    Rows state() const { return program.states[op.state]; }
    int columns(int weight) const { return op.weights[weight]->shape.columns; }
    const float *vector(int weight) const { return (const float *)op.weights[weight]->data; }

    /* Returns scratch memory, which is the op's until it ends. */
    template <class T> T *take(size_t count) {
        const size_t start = scratch_used;
        scratch_used = cuda_aligned(start + count * sizeof(T));
        Scratch &scratch = program.scratch;
        if (scratch_used > scratch.bytes) throw Refusal("a step outgrew its scratch memory");
        scratch.peak = size_max(scratch.peak, scratch_used);
        return (T *)(scratch.memory + start);
    }

    Rows take_rows(size_t count, int width) { return {take<float>(count * width), width}; }

    template <class Kernel, class... Arguments>
    void launch(const char *name, Kernel kernel, Grid grid, const Arguments &...arguments) {
        if (progress.is_dry_run) return;
        program.gpu.launch(kernel, grid, arguments...);
        note_in_timeline(name);
    }

    void note_in_timeline(const char *name) const {
        if (Timeline *timeline = progress.timeline) {
            timeline->launches.push_back({name, (int32_t)(&op - program.spec.ops), 0});
            timeline->mark(program.gpu);
        }
    }

    /* Runs f(row, column) on the device, so it must capture no pointer to the host's memory. */
    template <class F> void each_value(int width, F f) {
        const int threads = imin(VALUE_THREADS, ceil_div(width, WARP) * WARP);
        launch("for_values", for_values<F>, {dim3(ceil_div(width, threads), rows), threads}, width,
               f);
    }
};

/* Returns where the caller must encode the op's out[0], in the forms that later ops multiply. */
EncodedInput encodings_ahead(Call &c);

/* Does the same for a kernel that holds less than whole tiles, and so calls encode_blocks. */
EncodedInput block_encodings_ahead(Call &c);

using Op = void(Call &);

Op embed, rms_norm, layer_norm, matmul, glu, route, experts, head_matmul, top_k, pair_scores, slice,
    concat, add, bias, scale, mul_act, softcap, clamp, position_scale, rope_angles, rope, store_kv,
    attention, rank_blocks, salience, conv, dynamic_conv, gated_delta_net, read_state,
    select_outputs, sample, read_input, leave_in_buffer, send_rows, receive_rows;

/* A fusion launches the op together with some that follow, with the bits that they give one by one.
 * It returns false, and launches nothing, if they are not of its pattern. */
using Fusion = bool(Call &);

Fusion fuse_delta_layer, fuse_head_inputs, fuse_norm_into_matmul, fuse_routing;

/* Write the accepted draft rows to the KV caches, and to the recurrent states. */
void commit_caches(Program &program, const Step &step, Progress &progress);
void commit_states(Program &program, const Step &step, Progress &progress);

void launch_alone(Call &call);
void launch_ops(Program &program, const Step &step, Progress progress = {});
