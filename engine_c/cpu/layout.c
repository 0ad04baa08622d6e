/* Reserves all the memory that a program's steps will use, and copies its pages and slots. */
#include <stdlib.h>

#include "cpu/memory.h"
#include "cpu/panels.h"
#include "cpu/program.h"

struct region {
    char *memory;
    size_t bytes;
    int unit;          /* LB_PAGE, LB_SLOT or LB_NONE */
    size_t unit_bytes; /* the part of each page or slot that lies here */
};

static void *reserve_units(cpu_program *state, int unit, size_t unit_bytes, size_t bytes) {
    char *memory = map_memory(bytes);
    if (memory) state->regions[state->region_count++] = (region){memory, bytes, unit, unit_bytes};
    return memory;
}

static void *reserve(cpu_program *state, size_t bytes) {
    return reserve_units(state, LB_NONE, 0, bytes);
}

static bool reserve_buffer(lb_program *program, int index) {
    cpu_program *state = program->state;
    const lb_buffer_spec spec = program->spec.buffers[index];
    /* The extra panel lets a kernel overrun the last head of a row. The odd line keeps rows from
     * mapping to the same cache sets. */
    const size_t stride = round_up((size_t)spec.width, MAX_PANEL) + MAX_PANEL + 16;
    const int rows = spec.selected ? program->spec.max_outputs : program->spec.max_rows;
    state->buffers[index] =
        (cpu_buffer){reserve(state, (size_t)rows * stride * sizeof(float)), stride, spec.width};
    return state->buffers[index].data;
}

static bool reserve_cache(lb_program *program, int index) {
    cpu_program *state = program->state;
    kv_cache *cache = &state->caches[index];
    *cache = cache_for(&program->spec, index, cpu_of(program->device)->kernels->panel);
    const size_t page_bytes = (size_t)cache->heads * cache->head_bytes;
    cache->data =
        reserve_units(state, cache->paging.window ? LB_SLOT : LB_PAGE,
                      page_bytes * (size_t)(cache->paging.window ? cache->paging.ring_pages : 1),
                      page_bytes * (size_t)(cache->paging.draft_page + 1));
    return cache->data;
}

static bool reserve_state(lb_program *program, int index) {
    cpu_program *state = program->state;
    const lb_state_spec spec = program->spec.states[index];
    const size_t floats = (size_t)spec.rows * round_up((size_t)spec.columns, MAX_PANEL);
    const size_t bytes = floats * sizeof(float);
    float *data = reserve_units(state, LB_SLOT, bytes, bytes * (size_t)program->spec.slots);
    state->states[index] = (cpu_buffer){data, floats, spec.columns};
    return data;
}

static bool reserve_log(lb_program *program, int index) {
    cpu_program *state = program->state;
    const lb_op *op = &program->spec.ops[index];
    if (!writes_memory(op)) return true;
    cpu_buffer *log = &state->logs[index];
    for (int i = 0; i < LB_OPERANDS && op->in[i] != LB_NONE; i++)
        log->stride += (size_t)program->spec.buffers[op->in[i]].width;
    log->data = reserve(state, LB_MAX_DRAFTS * log->stride * sizeof(float));
    return log->data;
}

static bool reserve_scratch(lb_program *program) {
    const lb_program_spec *spec = &program->spec;
    cpu_program *state = program->state;
    scratch_size most = {64, 64};
    for (const lb_op *op = spec->ops; op < spec->ops + spec->op_count; op++) {
        if (!implementation(program, op)->scratch) continue;
        const op_call call = call_for(program, op, spec->max_rows, spec->max_outputs);
        const scratch_size size = implementation(program, op)->scratch(&call);
        if (size.shared > most.shared) most.shared = size.shared;
        if (size.per_worker > most.per_worker) most.per_worker = size.per_worker;
    }
    state->worker_bytes = round_up(most.per_worker, 64);
    state->shared_scratch = reserve(state, most.shared);
    state->worker_scratch =
        reserve(state, state->worker_bytes * (size_t)cpu_of(program->device)->threads);
    return state->shared_scratch && state->worker_scratch;
}

bool cpu_prepare(lb_program *program) {
    const lb_program_spec *spec = &program->spec;
    const int regions =
        spec->buffer_count + spec->cache_count + spec->state_count + spec->op_count + 2;
    cpu_program *state = program->state = new_array(1, sizeof *state);
    if (!state) return false;
    state->regions = new_array((size_t)regions, sizeof *state->regions);
    state->buffers = new_array((size_t)spec->buffer_count, sizeof *state->buffers);
    state->caches = new_array((size_t)spec->cache_count, sizeof *state->caches);
    state->states = new_array((size_t)spec->state_count, sizeof *state->states);
    state->logs = new_array((size_t)spec->op_count, sizeof *state->logs);
    bool ready = state->regions && state->buffers && state->caches && state->states && state->logs;
    for (int i = 0; ready && i < spec->buffer_count; i++) ready = reserve_buffer(program, i);
    for (int i = 0; ready && i < spec->cache_count; i++) ready = reserve_cache(program, i);
    for (int i = 0; ready && i < spec->state_count; i++) ready = reserve_state(program, i);
    for (int i = 0; ready && i < spec->op_count; i++) ready = reserve_log(program, i);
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
    free(state->logs);
    free(state);
}

size_t cpu_unit_bytes(const lb_program *program, int unit) {
    const cpu_program *state = program->state;
    size_t bytes = 0;
    for (int i = 0; i < state->region_count; i++)
        if (state->regions[i].unit == unit) bytes += state->regions[i].unit_bytes;
    return bytes;
}

bool cpu_copy(lb_program *program, int unit, int to, int from, void *host) {
    const cpu_program *state = program->state;
    size_t done = 0;
    for (const region *r = state->regions; r < state->regions + state->region_count; r++) {
        if (r->unit != unit) continue;
        memcpy(to == LB_NONE ? (char *)host + done : r->memory + (size_t)to * r->unit_bytes,
               from == LB_NONE ? (char *)host + done : r->memory + (size_t)from * r->unit_bytes,
               r->unit_bytes);
        done += r->unit_bytes;
    }
    return true;
}
