/* One op's view of a step. An op launches kernels that depend on the step's shape alone. */
#pragma once

#include "cuda/program.cuh"

/* A timeline has an event before a step's first launch, and one after each launch. */
struct Timeline {
    std::vector<TimingEvent> events;
    std::vector<lb_launch> launches;

    /* An external event stays in a captured graph, as a node of its own. */
    void mark(const Gpu &gpu) {
        events.push_back(timing_event());
        must(cudaEventRecordWithFlags(events.back().get(), gpu.stream(), cudaEventRecordExternal));
    }
};

/* The ops of one step share this state. */
struct Progress {
    bool is_dry_run = false;            /* a dry run, which checks limits and launches nothing */
    const lb_op *encoded_for = nullptr; /* the op whose input the program's encodings hold */
    Timeline *timeline = nullptr;       /* if the step is profiled */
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
    int rows = 0; /* all the step's, or its outputs */
    size_t scratch_used = 0;

    const KvCache &cache() const { return program.caches[op.cache]; }
    Rows state() const { return program.states[op.state]; }
    int columns(int weight) const { return op.weights[weight]->shape.columns; }
    const float *vector(int weight) const { return (const float *)op.weights[weight]->data; }

    /* Returns scratch memory, which is the op's until it ends. */
    template <class T> T *take(size_t count) {
        const size_t start = scratch_used;
        scratch_used = cuda_aligned(start + count * sizeof(T));
        return (T *)(claim(program.scratch, scratch_used) + start);
    }

    Rows take_rows(size_t count, int width) { return {take<float>(count * width), width}; }

    uint8_t *claim(Scratch &scratch, size_t bytes) {
        if (bytes > scratch.bytes) throw Refusal("a step outgrew its scratch memory");
        scratch.peak = size_max(scratch.peak, bytes);
        return scratch.memory;
    }

    template <class Kernel, class... Arguments>
    void launch(const char *name, Kernel kernel, Grid grid, const Arguments &...arguments) {
        if (progress.is_dry_run) return;
        program.gpu.launch(kernel, grid, arguments...);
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

/* Returns where to encode the op's output, if the next op multiplies it. */
EncodedInput encodings_ahead(Call &c);

/* Returns in[0], encoded in the forms that the op's weights take. */
EncodedInput encoded_input(Call &c);

/* Encodes the first `rows` rows of `x`. */
void encode_values(Call &c, EncodedInput to, int rows, Rows x);

/* Writes f(gates) * values to `encoded`, and to `out` if that has data. */
void activate(Call &c, int rows, Rows gates, Rows values, Rows out, EncodedInput encoded);

using Op = void(Call &);

Op embed, rms_norm, matmul, glu, route, experts, head_matmul, top_k, pair_scores, slice, concat,
    add, bias, scale, mul_act, softcap, position_scale, rope_angles, rope, store_kv, attention,
    rank_blocks, salience, conv, dynamic_conv, gated_delta_net, read_state, select_outputs, sample,
    read_input, leave_in_buffer;
