/* Reserves all the memory that a program's steps will use, and copies its pages and
 * state slots. */
#include <stdlib.h>

#include "cpu/memory.h"
#include "cpu/panels.h"
#include "cpu/program.h"

enum { SCRATCH_REGIONS = 2 }; /* the shared one and the workers' */

struct region {
    char *memory;
    size_t bytes;
    region_size size;
};

/* Returns NULL if there is no room. A meta device only counts the region. */
static void *reserve(lb_program *program, region_size size) {
    static _Alignas(CACHE_LINE_BYTES) char placeholder; /* ops know an absent operand by its NULL */
    cpu_program *state = program->state;
    const size_t bytes = count_region(program, size);
    if (program->device->is_meta) return &placeholder;
    char *memory = size.unit == LB_PAGE ? map_aligned_memory(bytes) : map_memory(bytes);
    if (memory) state->regions[state->region_count++] = (region){memory, bytes, size};
    return memory;
}

static bool reserve_buffer(lb_program *program, int index) {
    cpu_program *state = program->state;
    const lb_buffer_spec spec = program->spec.buffers[index];
    /* The extra panel lets a kernel overrun the last head of a row. The extra cache line keeps rows
     * from mapping to the same cache sets. */
    const size_t stride =
        round_up((size_t)spec.width, MAX_PANEL) + MAX_PANEL + CACHE_LINE_BYTES / sizeof(float);
    const int rows = spec.selected ? program->spec.max_outputs : program->spec.max_rows;
    float *data = reserve(program, working_region((size_t)rows * stride * sizeof(float)));
    state->buffers[index] = (cpu_buffer){data, stride, spec.width};
    return data != NULL;
}

static bool reserve_cache(lb_program *program, int index) {
    cpu_program *state = program->state;
    kv_cache *cache = &state->caches[index];
    *cache = cache_for(&program->spec, index, cpu_of(program->device)->kernels->panel);
    const size_t page_bytes = (size_t)cache->n_kv_heads * cache->head_bytes;
    cache->data = reserve(program, cache_region(&program->spec, cache->paging.window, page_bytes));
    return cache->data != NULL;
}

static bool reserve_state(lb_program *program, int index) {
    cpu_program *state = program->state;
    const lb_state_spec spec = program->spec.states[index];
    const size_t floats = (size_t)spec.rows * round_up((size_t)spec.columns, MAX_PANEL);
    float *data = reserve(program, state_region(floats));
    state->states[index] = (cpu_buffer){data, floats, spec.columns};
    return data != NULL;
}

static bool reserve_saved_inputs(lb_program *program, int index) {
    cpu_program *state = program->state;
    const lb_op *op = &program->spec.ops[index];
    if (!writes_cache(op)) return true;
    cpu_buffer *saved = &state->saved_inputs[index];
    saved->stride = total_input_width(&program->spec, op);
    saved->data = reserve(program, working_region(LB_MAX_DRAFTS * saved->stride * sizeof(float)));
    return saved->data != NULL;
}

/* Ops run one at a time, so they share the scratch memory of the one that needs most. */
static bool reserve_scratch(lb_program *program) {
    const lb_program_spec *spec = &program->spec;
    cpu_program *state = program->state;
    scratch_size largest = {CACHE_LINE_BYTES, CACHE_LINE_BYTES};
    for (const lb_op *op = spec->ops; op < spec->ops + spec->op_count; op++) {
        if (!implementation(program, op)->scratch) continue;
        const op_call call = call_for(program, op, spec->max_rows, spec->max_outputs);
        const scratch_size size = implementation(program, op)->scratch(&call);
        largest.shared = size_max(largest.shared, size.shared);
        largest.per_worker = size_max(largest.per_worker, size.per_worker);
    }
    const size_t workers = (size_t)cpu_of(program->device)->threads;
    state->worker_bytes = round_up(largest.per_worker, CACHE_LINE_BYTES);
    state->shared_scratch = reserve(program, working_region(largest.shared));
    state->worker_scratch = reserve(program, working_region(workers * state->worker_bytes));
    return state->shared_scratch && state->worker_scratch;
}

bool cpu_prepare(lb_program *program) {
    const lb_program_spec *spec = &program->spec;
    const int max_regions = spec->buffer_count + spec->cache_count + spec->state_count +
                            spec->op_count + SCRATCH_REGIONS;
    cpu_program *state = new_array(1, sizeof *state);
    if (!state) return false;
    program->state = state;
    state->regions = new_array((size_t)max_regions, sizeof *state->regions);
    state->buffers = new_array((size_t)spec->buffer_count, sizeof *state->buffers);
    state->caches = new_array((size_t)spec->cache_count, sizeof *state->caches);
    state->states = new_array((size_t)spec->state_count, sizeof *state->states);
    state->saved_inputs = new_array((size_t)spec->op_count, sizeof *state->saved_inputs);
    bool ready =
        state->regions && state->buffers && state->caches && state->states && state->saved_inputs;
    for (int i = 0; ready && i < spec->buffer_count; i++) ready = reserve_buffer(program, i);
    for (int i = 0; ready && i < spec->cache_count; i++) ready = reserve_cache(program, i);
    for (int i = 0; ready && i < spec->state_count; i++) ready = reserve_state(program, i);
    for (int i = 0; ready && i < spec->op_count; i++) ready = reserve_saved_inputs(program, i);
    return ready && reserve_scratch(program);
}

void cpu_discard(lb_program *program) {
    cpu_program *state = program->state;
    for (int i = 0; i < state->region_count; i++)
        unmap_memory(state->regions[i].memory, state->regions[i].bytes);
    free(state->regions);
    free(state->buffers);
    free(state->caches);
    free(state->states);
    free(state->saved_inputs);
    free(state);
}

/* On the host, a unit's parts lie one after another, in the order of their regions. */
bool cpu_copy(lb_program *program, int unit, int to, int from, void *host) {
    const cpu_program *state = program->state;
    size_t offset = 0;
    for (const region *r = state->regions; r < state->regions + state->region_count; r++) {
        if (r->size.unit != unit) continue;
        const size_t bytes = r->size.unit_bytes;
        char *target = to == LB_NONE ? (char *)host + offset : r->memory + (size_t)to * bytes;
        char *source = from == LB_NONE ? (char *)host + offset : r->memory + (size_t)from * bytes;
        memcpy(target, source, bytes);
        offset += bytes;
    }
    return true;
}
