/* Reserves all the memory that a program's steps will use, and copies its pages and slots. */
#include <algorithm>

#include "cuda/call.cuh"

constexpr size_t SPARE_BYTES = 64 << 20; /* for the driver, which loads kernels when first used */

template <class T> T *Program::reserve(size_t bytes, int unit, size_t unit_bytes) {
    regions.push_back({device_memory(bytes), unit, unit_bytes});
    /* Zeros, since a page or a slot is copied whole, however little of it was written. */
    if (unit != LB_NONE) must(cudaMemsetAsync(regions.back().memory.get(), 0, bytes, gpu.stream()));
    return (T *)regions.back().memory.get();
}

void Program::prepare(const lb_op &op) {
    const size_t index = &op - spec.ops;
    if (op.cache != LB_NONE && !caches[op.cache].data) {
        Cache &c = caches[op.cache] = cache_for(spec, spec.caches[op.cache]);
        const size_t page = (size_t)c.heads * c.head_bytes;
        c.data =
            reserve<uint8_t>(page * (c.paging.draft_page + 1), c.paging.window ? LB_SLOT : LB_PAGE,
                             page * (c.paging.window ? c.paging.ring_pages : 1));
    }
    if (op.kind == LB_GATED_DELTA_NET)
        states[op.state].width =
            (int)std::max((size_t)states[op.state].width, delta_state_floats(spec, op));
    if (writes_memory(&op)) {
        for (int input : op.in) logs[index].width += input == LB_NONE ? 0 : buffers[input].width;
        logs[index].data = reserve<float>(sizeof(float) * LB_MAX_DRAFTS * logs[index].width);
    }
    if (op.kind == LB_ATTENTION) {
        const Cache &c = caches[op.cache];
        const Sight own = {&op, c.paging, buffers[op.in[0]].width / (c.heads * c.head_dim)};
        const auto same = std::find_if(sights.begin(), sights.end(), [&](const Sight &s) {
            return s.op->flags == op.flags && s.group == own.group &&
                   s.paging.window == c.paging.window && s.paging.first == c.paging.first;
        });
        sight_of[index] = (int)(same - sights.begin());
        if (same == sights.end()) sights.push_back(own);
    }
}

Program::Program(Gpu &device, const lb_program &program)
    : gpu(device), spec(program.spec), logs(spec.op_count), caches(spec.cache_count),
      sight_of(spec.op_count) {
    require_at_most(spec.max_rows, 65535, "the rows in a step");
    for (const lb_buffer_spec *b = spec.buffers; b < spec.buffers + spec.buffer_count; b++) {
        const size_t rows = b->selected ? spec.max_outputs : spec.max_rows;
        buffers.push_back({reserve<float>(rows * b->width * sizeof(float)), b->width});
    }
    for (const lb_state_spec *s = spec.states; s < spec.states + spec.state_count; s++) {
        require_at_most(s->rows, (1 << 28) / s->columns, "a state's rows");
        states.push_back({nullptr, s->rows * s->columns});
    }
    for (int i = 0; i < spec.op_count; i++) prepare(spec.ops[i]);
    for (Rows &state : states) {
        const size_t bytes = state.width * sizeof(float);
        state.data = reserve<float>(bytes * spec.slots, LB_SLOT, bytes);
    }

    for (int i = 0; i < program.pass_count; i++) rehearse(program.passes[i]);
    for (Scratch *s : {&scratch, &encodings[BYTES], &encodings[HALVES]})
        s->memory = device_memory(s->bytes);
    arena.reserve(arena_bytes(program, *this));
    picks = device_memory(spec.max_outputs * sizeof(lb_sampled_token));
    landed_picks = pinned_memory(spec.max_outputs * sizeof(lb_sampled_token));

    size_t free, total;
    must(cudaMemGetInfo(&free, &total));
    if (free < SPARE_BYTES) must(cudaErrorMemoryAllocation);
}

size_t Program::unit_bytes(int unit) const {
    size_t bytes = 0;
    for (const Region &r : regions) bytes += r.unit == unit ? r.unit_bytes : 0;
    return bytes;
}

void Program::copy(int unit, int to, int from, uint8_t *host) {
    const cudaMemcpyKind kind = to == LB_NONE     ? cudaMemcpyDeviceToHost
                                : from == LB_NONE ? cudaMemcpyHostToDevice
                                                  : cudaMemcpyDeviceToDevice;
    size_t done = 0;
    for (const Region &r : regions) {
        if (r.unit != unit) continue;
        const auto at = [&](int i) {
            return i == LB_NONE ? host + done : r.memory.get() + i * r.unit_bytes;
        };
        gpu.copy(at(to), at(from), r.unit_bytes, kind);
        done += r.unit_bytes;
    }
    if (kind != cudaMemcpyDeviceToDevice) gpu.wait();
}
