/* Reserves all the memory that a program's steps will use, and copies its pages and
 * state slots. */
#include "cuda/call.cuh"

namespace {

constexpr size_t SPARE_BYTES = 64 << 20;  /* for the driver, which loads kernels when first used */
constexpr int MAX_STATE_FLOATS = 1 << 28; /* kernels index a state with an int, after padding */

/* Plans for a GPU trust core/cuda_sizes.h, so it must not drift from what the kernels use. */
void require_planned(size_t used, size_t planned, const char *what) {
    if (used != planned)
        throw Refusal(std::string(what) + " takes " + std::to_string(used) + " bytes, but " +
                      std::to_string(planned) + " were planned");
}

} // namespace

uint8_t *Program::reserve_bytes(lb_program &program, region_size size) {
    const size_t bytes = count_region(&program, size);
    if (!bytes) return nullptr;
    regions.push_back({device_memory(bytes), size});
    uint8_t *memory = regions.back().memory.get();
    /* A page or a state slot is copied whole, however little of it was written. */
    if (size.unit != LB_NONE) must(cudaMemsetAsync(memory, 0, bytes, gpu.stream()));
    return memory;
}

void Program::reserve_cache(lb_program &program, int index) {
    KvCache cache = cache_for(spec, spec.caches[index]);
    const region_size size = cuda_cache_region(&spec, index);
    const size_t draft_page_bytes = size.working_bytes;
    require_planned((size_t)cache.n_kv_heads * cache.head_bytes, draft_page_bytes, "a page");
    cache.data = reserve<uint8_t>(program, size);
    caches.push_back(cache);
}

void Program::reserve_scratch(lb_program &program) {
    const auto of_size = [&](size_t bytes) {
        return Scratch{reserve<uint8_t>(program, working_region(bytes)), bytes};
    };
    const cuda_scratch sizes = cuda_scratch_for(&spec);
    scratch = of_size(sizes.general);
    encodings[BYTES] = of_size(CUDA_ENCODINGS * sizes.byte_inputs);
    encodings[HALVES] = of_size(CUDA_ENCODINGS * sizes.half_inputs);
    const size_t counter_bytes = CUDA_COUNTERS * sizeof(int);
    counters = reserve<int>(program, working_region(counter_bytes));
    must(cudaMemsetAsync(counters, 0, counter_bytes, gpu.stream()));
}

void Program::assign_schedule(const lb_op &op) {
    const lb_op *owner = cuda_schedule_owner(&spec, &op);
    if (owner != &op) {
        schedule_of[&op - spec.ops] = schedule_of[owner - spec.ops];
        return;
    }
    schedule_of[&op - spec.ops] = (int)schedule_keys.size();
    schedule_keys.push_back({&op, caches[op.cache].paging, gqa_group(&spec, &op)});
}

Program::Program(Gpu &device, lb_program &program)
    : gpu(device), owner(program), spec(program.spec), draft_logs(spec.op_count),
      schedule_of(spec.op_count) {
    require_at_most(spec.max_rows, MAX_GRID_ROWS, "the rows in a step");
    for (int i = 0; i < spec.buffer_count; i++) {
        float *data = reserve<float>(program, cuda_buffer_region(&spec, i));
        buffers.push_back({data, spec.buffers[i].width});
    }
    for (int i = 0; i < spec.cache_count; i++) reserve_cache(program, i);
    for (int i = 0; i < spec.state_count; i++) {
        const lb_state_spec state = spec.states[i];
        require_at_most(state.rows, MAX_STATE_FLOATS / state.columns, "a state's rows");
        const size_t floats = cuda_state_floats(&spec, i);
        states.push_back({reserve<float>(program, state_region(floats)), (int)floats});
    }
    for (int i = 0; i < spec.op_count; i++) {
        const lb_op &op = spec.ops[i];
        if (op.kind == LB_ATTENTION) assign_schedule(op);
        float *data = reserve<float>(program, cuda_log_region(&spec, &op));
        draft_logs[i] = {data, (int)cuda_log_floats(&spec, &op)};
    }
    reserve_scratch(program);
    const size_t arena_bytes = cuda_arena_bytes(&program);
    arena.open(reserve<uint8_t>(program, working_region(arena_bytes)), arena_bytes);
    sampled = reserve<lb_sampled_token>(program, cuda_sampled_region(&spec));
    sampled_on_host = pinned_memory(spec.max_outputs * sizeof(lb_sampled_token));
    experts.open(*this, program);

    for (int i = 0; i < spec.pass_count; i++) dry_run(program.passes[i]);
    require_planned(scratch.peak, scratch.bytes, "scratch memory");

    size_t free_bytes, total_bytes;
    must(cudaMemGetInfo(&free_bytes, &total_bytes));
    if (free_bytes < SPARE_BYTES) must(cudaErrorMemoryAllocation);
}

/* On the host, a unit's parts lie one after another, in the order of their regions. */
void Program::copy(int unit, int to, int from, uint8_t *host) {
    cudaMemcpyKind kind = cudaMemcpyDeviceToDevice;
    if (to == LB_NONE) kind = cudaMemcpyDeviceToHost;
    if (from == LB_NONE) kind = cudaMemcpyHostToDevice;
    size_t offset = 0;
    for (const Region &region : regions) {
        if (region.size.unit != unit) continue;
        const size_t bytes = region.size.unit_bytes;
        const auto part = [&](int index) {
            return index == LB_NONE ? host + offset : region.memory.get() + index * bytes;
        };
        gpu.copy(part(to), part(from), bytes, kind);
        offset += bytes;
    }
    if (kind != cudaMemcpyDeviceToDevice) gpu.wait();
}
