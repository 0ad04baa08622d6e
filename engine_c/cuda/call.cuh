/* One op's view of a step. An op launches kernels that depend on the step's shape alone. */
#pragma once

#include "cuda/program.cuh"

/* Events around a step's launches: one before the first, and one after each. */
struct Timeline {
    std::vector<TimingEvent> events;
    std::vector<lb_launch> launches;

    /* An external event stays in a captured graph, as a node of its own. */
    void mark(const Gpu &gpu) {
        events.push_back(timing_event());
        must(cudaEventRecordWithFlags(events.back().get(), gpu.stream(), cudaEventRecordExternal));
    }
};

/* What the ops of one step pass on. */
struct Progress {
    bool is_rehearsal = false;          /* sizes are being learnt, and nothing is launched */
    const lb_op *encoded_for = nullptr; /* the op whose input the program's encodings hold */
    Timeline *timeline = nullptr;       /* if the step is profiled */
};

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
    size_t taken = 0;

    const Cache &cache() const { return program.caches[op.cache]; }
    Rows state() const { return program.states[op.state]; }
    int columns(int weight) const { return op.weights[weight]->shape.columns; }
    const float *vector(int weight) const { return (const float *)op.weights[weight]->data; }

    /* Scratch memory, which is the op's until it ends. */
    template <class T> T *take(size_t count) {
        const size_t start = taken;
        taken = round_up(start + count * sizeof(T), 256);
        uint8_t *memory = claim(program.scratch, taken);
        return memory ? (T *)(memory + start) : nullptr;
    }

    Rows take_rows(size_t count, int width) { return {take<float>(count * width), width}; }

    uint8_t *claim(Scratch &scratch, size_t bytes) {
        if (progress.is_rehearsal && bytes > scratch.bytes) scratch.bytes = bytes;
        if (bytes > scratch.bytes) throw Refusal("a step outgrew its scratch memory");
        return scratch.memory.get();
    }

    template <class Kernel, class... Arguments>
    void launch(const char *name, Kernel kernel, Grid grid, const Arguments &...arguments) {
        if (progress.is_rehearsal) return;
        program.gpu.launch(kernel, grid, arguments...);
        if (Timeline *timeline = progress.timeline) {
            timeline->launches.push_back({name, (int32_t)(&op - program.spec.ops), 0});
            timeline->mark(program.gpu);
        }
    }

    /* Runs f(row, column) on the device, so it must capture no pointer to the host's memory. */
    template <class F> void each_value(int width, F f) {
        const int threads = imin(256, ceil_div(width, WARP) * WARP);
        launch("for_values", for_values<F>, {dim3(ceil_div(width, threads), rows), threads}, width,
               f);
    }
};

/* Places for the op's output in the forms that the next op multiplies, if it does. */
Encoded encodings_ahead(Call &c);

/* in[0], in the forms that the op's weights take. */
Encoded encoded_input(Call &c);

/* f(gates) * values, into `out` if it has data, and into `encoded`. */
void activate(Call &c, int rows, Rows gates, Rows values, Rows out, Encoded encoded);

using Op = void(Call &);

Op embed, rms_norm, matmul, gated, route, experts, add, bias, scale, gate, softcap, angles, rope,
    store_kv, attention, rank_blocks, salience, conv, delta, recall, select_outputs, sample;

/* The floats in a slot of the op's state. */
size_t delta_state_floats(const lb_program_spec &spec, const lb_op &op);
