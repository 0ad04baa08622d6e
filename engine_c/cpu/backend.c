/* The CPU back end: picks a kernel set, and holds weights. */
#include <stdlib.h>

#include "cpu/features.h"
#include "cpu/memory.h"
#include "cpu/panels.h"
#include "cpu/program.h"

enum { MAX_THREADS = 1024 };

/* Weights -------------------------------------------------------------------------------------- */

static void *allocate(lb_device *device, size_t bytes) {
    (void)device;
    return map_memory(bytes);
}

static void release(lb_device *device, void *memory, size_t bytes) {
    (void)device;
    unmap_memory(memory, bytes);
}

static void forget(lb_device *device, void *memory, size_t bytes) {
    (void)device;
    forget_memory(memory, bytes);
}

static size_t tensor_bytes(const lb_device *device, const lb_shape *shape) {
    const int panel = cpu_of(device)->kernels->panel;
    if (shape->is_vector) return round_up((size_t)shape->columns, MAX_PANEL) * sizeof(float);
    return round_up((size_t)ceil_div(shape->rows, panel) * panel_bytes(shape, panel), 64);
}

static bool upload(lb_tensor *tensor, int first_row, int rows, const void *data) {
    if (tensor->shape.is_vector)
        memcpy(tensor->data, data, (size_t)rows * row_bytes(LB_F32, tensor->shape.columns));
    else pack_rows(tensor, cpu_of(tensor->device)->kernels->panel, first_row, rows, data);
    return true;
}

/* Devices -------------------------------------------------------------------------------------- */

static void close_device(lb_device *device) {
    pool_destroy(cpu_of(device)->pool);
    free(device);
}

static const backend CPU_BACKEND = {
    .close = close_device,
    .allocate = allocate,
    .release = release,
    .forget = forget,
    .tensor_bytes = tensor_bytes,
    .upload = upload,
    .prepare = cpu_prepare,
    .discard = cpu_discard,
    .run = cpu_run,
    .resample = cpu_repick,
    .commit = cpu_commit,
    .unit_bytes = cpu_unit_bytes,
    .copy = cpu_copy,
    .download = cpu_download,
};

/* Fastest first. The build defines WITH_ for each set that it has. */
static const kernel_set *usable_kernels(int index) {
    const kernel_set *sets[5];
    int count = 0;
#ifdef WITH_AVX512
    if (has_avx512_vnni()) sets[count++] = &AVX512_KERNELS;
#endif
#ifdef WITH_AVXVNNI
    if (has_avx_vnni()) sets[count++] = &AVXVNNI_KERNELS;
#endif
#ifdef WITH_AVX2
    if (has_avx2()) sets[count++] = &AVX2_KERNELS;
#endif
#ifdef WITH_NEON
    if (has_dot_products()) sets[count++] = &NEON_KERNELS;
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
