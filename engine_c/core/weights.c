/* Tensors, and the memory that they share. */
#include <pthread.h>
#include <stdlib.h>

#include "core/backend.h"
#include "core/formats.h"

struct lb_weights {
    lb_device *device;
    pthread_mutex_t allocation_lock; /* threads that write tensors race to allocate */
    void *memory;
    lb_weights_size bytes;
    int count;
    lb_tensor tensors[];
};

static bool validate_shapes(const lb_device *device, const lb_shape *shapes, int count) {
    REQUIRE(count > 0 && count <= MAX_ITEMS, "cannot hold %d tensors", count);
    for (int i = 0; i < count; i++) {
        const lb_shape *s = &shapes[i];
        REQUIRE(in_range(s->type, LB_TYPE_COUNT), "tensor %d has an unknown type", i);
        const int max_columns = s->is_vector ? MAX_WIDTH : MAX_COLUMNS;
        REQUIRE(s->rows > 0 && s->rows <= MAX_WIDTH && s->columns > 0 && s->columns <= max_columns,
                "tensor %d cannot be %d x %d", i, s->rows, s->columns);
        REQUIRE(s->columns % FORMATS[s->type].columns == 0,
                "tensor %d has rows of %d, which are not whole %s blocks", i, s->columns,
                FORMATS[s->type].name);
        REQUIRE(!s->is_vector || (s->type == LB_F32 && s->rows == 1),
                "tensor %d is a vector, so it must be one row of F32", i);
        REQUIRE(!s->is_offloaded || (device->can_offload && s->rows % EXPERT_ALIGNMENT == 0),
                "tensor %d cannot be offloaded, as only a GPU's experts can", i);
    }
    return true;
}

static void set_memory(lb_weights *weights, char *memory) {
    weights->memory = memory;
    for (lb_tensor *t = weights->tensors; t < weights->tensors + weights->count; t++) {
        if (t->shape.is_offloaded) continue;
        t->data = memory;
        if (memory) memory += t->device->backend->tensor_bytes(t->device, &t->shape);
    }
}

/* Allocates the weights' memory, unless they have it. */
static bool ensure_allocated(lb_weights *weights) {
    REQUIRE(!weights->device->is_meta, "weights on a meta device can only be measured");
    pthread_mutex_lock(&weights->allocation_lock);
    lb_device *device = weights->device;
    if (!weights->memory)
        set_memory(weights, device->backend->allocate(device, weights->bytes.on_device));
    const bool is_allocated = weights->memory != NULL;
    pthread_mutex_unlock(&weights->allocation_lock);
    return is_allocated;
}

static void release(lb_weights *weights) {
    lb_device *device = weights->device;
    if (weights->memory)
        device->backend->release(device, weights->memory, weights->bytes.on_device);
    set_memory(weights, NULL);
}

static bool allocate_offloaded(lb_weights *weights) {
    const backend *table = weights->device->backend;
    if (weights->bytes.offloaded && !table->offload(weights->tensors, weights->count)) return false;
    for (const lb_tensor *t = weights->tensors; t < weights->tensors + weights->count; t++)
        if (t->shape.is_offloaded && !t->is_pinned)
            weights->bytes.unpinned += table->tensor_bytes(t->device, &t->shape);
    return true;
}

lb_weights *lb_weights_create(lb_device *device, const lb_shape *shapes, int32_t count) {
    if (!validate_shapes(device, shapes, count)) return NULL;
    lb_weights *weights = new_array(1, sizeof *weights + (size_t)count * sizeof(lb_tensor));
    if (!weights) return NULL;
    retain_device(device);
    *weights = (lb_weights){
        .device = device, .allocation_lock = PTHREAD_MUTEX_INITIALIZER, .count = count};
    for (int i = 0; i < count; i++) {
        weights->tensors[i] = (lb_tensor){.device = device, .owner = weights, .shape = shapes[i]};
        const size_t bytes = device->backend->tensor_bytes(device, &shapes[i]);
        if (shapes[i].is_offloaded) weights->bytes.offloaded += bytes;
        else weights->bytes.on_device += bytes;
    }
    if (device->is_meta || (ensure_allocated(weights) && allocate_offloaded(weights)))
        return weights;
    lb_weights_destroy(weights);
    return NULL;
}

lb_tensor *lb_weights_tensor(lb_weights *weights, int32_t index) {
    if (in_range(index, weights->count)) return &weights->tensors[index];
    fail("there is no tensor %d", index);
    return NULL;
}

lb_weights_size lb_weights_bytes(const lb_weights *weights) { return weights->bytes; }

void lb_weights_unload(lb_weights *weights) {
    const backend *table = weights->device->backend;
    if (!weights->memory) return;
    if (table->decommit)
        table->decommit(weights->device, weights->memory, weights->bytes.on_device);
    else release(weights);
}

void lb_weights_destroy(lb_weights *weights) {
    if (!weights) return;
    release(weights);
    for (lb_tensor *t = weights->tensors; t < weights->tensors + weights->count; t++)
        if (t->shape.is_offloaded && t->data) t->device->backend->release_offloaded(t);
    lb_device_close(weights->device);
    free(weights);
}

bool lb_tensor_write(lb_tensor *tensor, int32_t first_row, const void *data, size_t size) {
    const lb_shape *shape = &tensor->shape;
    const size_t row_size = row_bytes(shape->type, shape->columns);
    REQUIRE(size % row_size == 0, "%zu bytes are not whole rows of %zu", size, row_size);
    const size_t rows = size / row_size;
    REQUIRE(in_range(first_row, shape->rows) && rows <= (size_t)(shape->rows - first_row),
            "%zu rows from row %d do not fit in %d", rows, first_row, shape->rows);
    REQUIRE(!shape->is_offloaded ||
                (first_row % EXPERT_ALIGNMENT == 0 && rows % EXPERT_ALIGNMENT == 0),
            "an offloaded tensor takes multiples of %d rows", EXPERT_ALIGNMENT);
    if (!ensure_allocated(tensor->owner)) return false;
    return tensor->device->backend->upload(tensor, first_row, (int)rows, data);
}
