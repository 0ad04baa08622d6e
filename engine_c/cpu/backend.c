/* The CPU back end: chooses a kernel set, and holds weights. */
#include <stdlib.h>

#include "cpu/features.h"
#include "cpu/memory.h"
#include "cpu/panels.h"
#include "cpu/program.h"

enum { MAX_THREADS = 1024, MAX_KERNEL_SETS = 6 };

/* Weights -------------------------------------------------------------------------------------- */

static void *allocate(lb_device *device, size_t bytes) {
    (void)device;
    return map_memory(bytes);
}

static void release(lb_device *device, void *memory, size_t bytes) {
    (void)device;
    unmap_memory(memory, bytes);
}

static void decommit(lb_device *device, void *memory, size_t bytes) {
    (void)device;
    decommit_memory(memory, bytes);
}

static size_t tensor_bytes(const lb_device *device, const lb_shape *shape) {
    const int panel = cpu_of(device)->kernels->panel;
    if (shape->is_vector) return round_up((size_t)shape->columns, MAX_PANEL) * sizeof(float);
    return round_up((size_t)ceil_div(shape->rows, panel) * panel_bytes(shape, panel),
                    CACHE_LINE_BYTES);
}

static bool upload(lb_tensor *tensor, int first_row, int rows, const void *data) {
    if (tensor->shape.is_vector)
        memcpy(tensor->data, data, (size_t)rows * row_bytes(LB_F32, tensor->shape.columns));
    else pack_rows(tensor, cpu_of(tensor->device)->kernels->panel, first_row, rows, data);
    return true;
}

/* Devices -------------------------------------------------------------------------------------- */

static void close_device(lb_device *device) {
    if (!device->is_meta) pool_destroy(cpu_of(device)->pool);
    free(device);
}

static const backend CPU_BACKEND = {
    .close = close_device,
    .allocate = allocate,
    .release = release,
    .decommit = decommit,
    .tensor_bytes = tensor_bytes,
    .upload = upload,
    .prepare = cpu_prepare,
    .discard = cpu_discard,
    .wait = cpu_run,
    .resample = cpu_resample,
    .commit = cpu_commit,
    .copy = cpu_copy,
    .download = cpu_download,
};

/* Returns the kernel sets fastest first, then NULL. The build defines WITH_* for those it has. */
static const kernel_set *usable_kernels(int index) {
    const kernel_set *sets[MAX_KERNEL_SETS];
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
    if (has_dotprod()) sets[count++] = &NEON_KERNELS;
#endif
    sets[count++] = &PORTABLE_KERNELS;
    sets[count++] = &REFERENCE_KERNELS;
    return in_range(index, count) ? sets[index] : NULL;
}

const char *lb_cpu_kernels(int32_t index) {
    const kernel_set *kernels = usable_kernels(index);
    return kernels ? kernels->name : NULL;
}

static bool initialize(cpu_device *cpu, const char *kernels, int threads) {
    REQUIRE(threads >= 1 && threads <= MAX_THREADS, "threads must be 1 to %d", MAX_THREADS);
    cpu->threads = threads;
    for (int i = 0; usable_kernels(i); i++)
        if (!strcmp(usable_kernels(i)->name, kernels)) cpu->kernels = usable_kernels(i);
    REQUIRE(cpu->kernels, "this CPU cannot run the kernel set '%s'", kernels);
    if (cpu->base.is_meta) return true;
    cpu->pool = pool_create(threads);
    return cpu->pool != NULL;
}

static lb_device *open_device(const char *kernels, int threads, bool is_meta) {
    cpu_device *cpu = new_array(1, sizeof *cpu);
    if (!cpu) return NULL;
    cpu->base = (lb_device){.backend = &CPU_BACKEND, .is_meta = is_meta};
    if (initialize(cpu, kernels, threads)) return &cpu->base;
    free(cpu);
    return NULL;
}

lb_device *lb_cpu_open(const char *kernels, int32_t threads) {
    return open_device(kernels, threads, false);
}

lb_device *lb_cpu_open_meta(const char *kernels, int32_t threads) {
    return open_device(kernels, threads, true);
}
