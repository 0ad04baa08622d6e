/* The CPU back end: picks a kernel set, lays out a program's memory and walks its ops. */
#include <stdlib.h>

#include "cpu/memory.h"
#include "cpu/ops.h"
#include "cpu/panels.h"

enum { MAX_THREADS = 1024 };

typedef struct {
    lb_device base;
    const kernel_set *kernels;
    pool *pool;
    int threads;
} cpu_device;

typedef struct {
    void *memory;
    size_t bytes;
} region;

typedef struct {
    cpu_buffer *buffers;
    kv_cache *caches;
    char *shared_scratch, *worker_scratch;
    size_t worker_bytes;
    int region_count;
    region regions[];
} cpu_program;

static const cpu_device *cpu_of(const lb_device *device) { return (const cpu_device *)device; }

static const cpu_op *implementation(const cpu_device *cpu, int kind) {
    static const cpu_op *const OPS[LB_OP_COUNT] = {
        [LB_EMBED] = &EMBED_OP,       [LB_RMS_NORM] = &RMS_NORM_OP,   [LB_MATMUL] = &MATMUL_OP,
        [LB_GATED] = &GATED_OP,       [LB_ANGLES] = &ANGLES_OP,       [LB_ROPE] = &ROPE_OP,
        [LB_STORE_KV] = &STORE_KV_OP, [LB_ATTENTION] = &ATTENTION_OP, [LB_SELECT] = &SELECT_OP,
        [LB_SAMPLE] = &SAMPLE_OP,
    };
    static const cpu_op *const REFERENCE_OPS[LB_OP_COUNT] = {
        [LB_MATMUL] = &REFERENCE_MATMUL_OP,
        [LB_GATED] = &REFERENCE_GATED_OP,
        [LB_ATTENTION] = &REFERENCE_ATTENTION_OP,
    };
    return cpu->kernels == &REFERENCE_KERNELS && REFERENCE_OPS[kind] ? REFERENCE_OPS[kind]
                                                                     : OPS[kind];
}

/* Weights -------------------------------------------------------------------------------------- */

static void *allocate(lb_device *device, size_t bytes) {
    (void)device;
    return map_memory(bytes);
}

static void release(lb_device *device, void *memory, size_t bytes) {
    (void)device;
    unmap_memory(memory, bytes);
}

static size_t tensor_bytes(const lb_device *device, const lb_shape *shape) {
    const int panel = cpu_of(device)->kernels->panel;
    if (shape->is_vector) return round_up((size_t)shape->columns, MAX_PANEL) * sizeof(float);
    return round_up((size_t)ceil_div(shape->rows, panel) * panel_bytes(shape, panel), 64);
}

static void upload(lb_tensor *tensor, int first_row, int rows, const void *data) {
    if (tensor->shape.is_vector)
        memcpy(tensor->data, data, (size_t)rows * row_bytes(LB_F32, tensor->shape.columns));
    else pack_rows(tensor, cpu_of(tensor->device)->kernels->panel, first_row, rows, data);
}

/* Programs ------------------------------------------------------------------------------------- */

static op_call call_for(const lb_program *program, const lb_op *op, int all_rows, int outputs) {
    const cpu_device *cpu = cpu_of(program->device);
    const cpu_program *state = program->state;
    const int leading = op->out[0] != LB_NONE ? op->out[0] : op->in[0];
    op_call call = {
        .op = op,
        .spec = &program->spec,
        .kernels = cpu->kernels,
        .pool = cpu->pool,
        .cache = op->cache == LB_NONE ? NULL : &state->caches[op->cache],
        .rows = program->spec.buffers[leading].selected ? outputs : all_rows,
        .shared_scratch = state->shared_scratch,
        .worker_scratch = state->worker_scratch,
        .worker_bytes = state->worker_bytes,
    };
    for (int i = 0; i < LB_OPERANDS; i++) {
        if (op->in[i] != LB_NONE) call.in[i] = state->buffers[op->in[i]];
        if (op->out[i] != LB_NONE) call.out[i] = state->buffers[op->out[i]];
    }
    return call;
}

static void *reserve(cpu_program *state, size_t bytes) {
    void *memory = map_memory(bytes);
    if (memory) state->regions[state->region_count++] = (region){memory, bytes};
    return memory;
}

static bool reserve_buffer(lb_program *program, int index) {
    cpu_program *state = program->state;
    const lb_buffer_spec spec = program->spec.buffers[index];
    /* The extra vector lets a kernel overrun the last head of a row, and keeps rows from mapping
     * to the same cache sets. */
    const size_t stride = round_up((size_t)spec.width, MAX_PANEL) + 16;
    const int rows = spec.selected ? program->spec.max_outputs : program->spec.max_rows;
    state->buffers[index] =
        (cpu_buffer){reserve(state, (size_t)rows * stride * sizeof(float)), stride, spec.width};
    return state->buffers[index].data;
}

static bool reserve_cache(lb_program *program, int index) {
    cpu_program *state = program->state;
    const lb_cache_spec spec = program->spec.caches[index];
    const int panel = cpu_of(program->device)->kernels->panel;
    kv_cache *cache = &state->caches[index];
    *cache = (kv_cache){.heads = spec.heads,
                        .head_dim = spec.head_dim,
                        .panel = panel,
                        .padded_dim = ceil_div(spec.head_dim, panel) * panel,
                        .draft_page = program->spec.pages};
    const size_t page_bytes = (size_t)spec.heads * head_size(cache) * sizeof(half);
    cache->data = reserve(state, (size_t)(cache->draft_page + 1) * page_bytes);
    return cache->data;
}

static bool reserve_scratch(lb_program *program) {
    const cpu_device *cpu = cpu_of(program->device);
    const lb_program_spec *spec = &program->spec;
    cpu_program *state = program->state;
    scratch_size most = {64, 64};
    for (const lb_op *op = spec->ops; op < spec->ops + spec->op_count; op++) {
        if (!implementation(cpu, op->kind)->scratch) continue;
        const op_call call = call_for(program, op, spec->max_rows, spec->max_outputs);
        const scratch_size size = implementation(cpu, op->kind)->scratch(&call);
        if (size.shared > most.shared) most.shared = size.shared;
        if (size.per_worker > most.per_worker) most.per_worker = size.per_worker;
    }
    state->worker_bytes = round_up(most.per_worker, 64);
    state->shared_scratch = reserve(state, most.shared);
    state->worker_scratch = reserve(state, state->worker_bytes * (size_t)cpu->threads);
    return state->shared_scratch && state->worker_scratch;
}

static bool prepare(lb_program *program) {
    const lb_program_spec *spec = &program->spec;
    const size_t regions = (size_t)(spec->buffer_count + spec->cache_count + 2);
    cpu_program *state = program->state = new_array(1, sizeof *state + regions * sizeof(region));
    if (!state) return false;
    state->buffers = new_array((size_t)spec->buffer_count, sizeof *state->buffers);
    state->caches = new_array((size_t)spec->cache_count, sizeof *state->caches);
    bool ready = state->buffers && state->caches;
    for (int i = 0; ready && i < spec->buffer_count; i++) ready = reserve_buffer(program, i);
    for (int i = 0; ready && i < spec->cache_count; i++) ready = reserve_cache(program, i);
    return ready && reserve_scratch(program);
}

static void discard(lb_program *program) {
    cpu_program *state = program->state;
    for (int i = 0; i < state->region_count; i++)
        unmap_memory(state->regions[i].memory, state->regions[i].bytes);
    free(state->buffers);
    free(state->caches);
    free(state);
}

static bool run(lb_program *program, const step_plan *s, int op_count) {
    for (const lb_op *op = program->spec.ops; op < program->spec.ops + op_count; op++) {
        op_call call = call_for(program, op, s->row_count, s->output_count);
        call.step = s;
        if (call.rows) implementation(cpu_of(program->device), op->kind)->run(&call);
    }
    return true;
}

static void commit(lb_program *program, const step_plan *s, int row) {
    const cpu_program *state = program->state;
    const int position = s->rows[row].position;
    for (const kv_cache *c = state->caches; c < state->caches + program->spec.cache_count; c++)
        copy_slot(c, paged_slot(sequence_of(s, row), position), slot_seen_by(c, s, row, position));
}

static void download(const lb_program *program, int index, int rows, float *out) {
    const cpu_buffer buffer = ((const cpu_program *)program->state)->buffers[index];
    for (int row = 0; row < rows; row++, out += buffer.width)
        memcpy(out, row_of(buffer, row), (size_t)buffer.width * sizeof(float));
}

/* Devices -------------------------------------------------------------------------------------- */

static void close_device(lb_device *device) {
    pool_destroy(cpu_of(device)->pool);
    free(device);
}

static const backend CPU_BACKEND = {close_device, allocate, release, tensor_bytes, upload,
                                    prepare,      discard,  run,     commit,       download};

static const kernel_set *usable_kernels(int index) {
    const kernel_set *sets[4];
    int count = 0;
#ifdef __x86_64__
    /* Every CPU with AVX2 and FMA has F16C. */
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni"))
        sets[count++] = &AVX512_KERNELS;
    if (avx2) sets[count++] = &AVX2_KERNELS;
#endif
    sets[count++] = &PORTABLE_KERNELS;
    sets[count++] = &REFERENCE_KERNELS;
    return in_range(index, count) ? sets[index] : NULL;
}

const char *lb_cpu_kernels(int32_t index) {
    return usable_kernels(index) ? usable_kernels(index)->name : NULL;
}

static bool open_device(cpu_device *cpu, const char *kernels, int threads) {
    REQUIRE(threads >= 1 && threads <= MAX_THREADS, "threads must be 1 to %d", MAX_THREADS);
    *cpu = (cpu_device){.base.backend = &CPU_BACKEND, .threads = threads};
    for (int i = 0; usable_kernels(i); i++)
        if (!strcmp(usable_kernels(i)->name, kernels)) cpu->kernels = usable_kernels(i);
    REQUIRE(cpu->kernels, "this CPU cannot run the kernel set '%s'", kernels);
    cpu->pool = pool_create(threads);
    return cpu->pool;
}

lb_device *lb_cpu_open(const char *kernels, int32_t threads) {
    cpu_device *cpu = new_array(1, sizeof *cpu);
    if (cpu && open_device(cpu, kernels, threads)) return &cpu->base;
    free(cpu);
    return NULL;
}
