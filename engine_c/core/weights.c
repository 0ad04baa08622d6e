/* Tensors, and the memory that they share. */
#include <pthread.h>
#include <stdlib.h>

#include "core/backend.h"
#include "core/formats.h"

struct lb_weights {
    lb_device *device;
    pthread_mutex_t allocation_lock; /* threads that write tensors race to allocate */
    void *memory;
    size_t bytes;
    int count;
    lb_tensor tensors[];
};

static bool validate_shapes(const lb_shape *shapes, int count) {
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
    }
    return true;
}

static void set_memory(lb_weights *weights, char *memory) {
    weights->memory = memory;
    for (lb_tensor *t = weights->tensors; t < weights->tensors + weights->count; t++) {
        t->data = memory;
        if (memory) memory += t->device->backend->tensor_bytes(t->device, &t->shape);
    }
}

/* Allocates the weights' memory, unless they have it. */
static bool ensure_allocated(lb_weights *weights) {
    REQUIRE(!weights->device->is_meta, "weights on a meta device can only be measured");
    pthread_mutex_lock(&weights->allocation_lock);
    if (!weights->memory)
        set_memory(weights, weights->device->backend->allocate(weights->device, weights->bytes));
    const bool is_allocated = weights->memory != NULL;
    pthread_mutex_unlock(&weights->allocation_lock);
    return is_allocated;
}

static void release(lb_weights *weights) {
    if (weights->memory)
        weights->device->backend->release(weights->device, weights->memory, weights->bytes);
    set_memory(weights, NULL);
}

lb_weights *lb_weights_create(lb_device *device, const lb_shape *shapes, int32_t count) {
    if (!validate_shapes(shapes, count)) return NULL;
    lb_weights *weights = new_array(1, sizeof *weights + (size_t)count * sizeof(lb_tensor));
    if (!weights) return NULL;
    retain_device(device);
    *weights = (lb_weights){
        .device = device, .allocation_lock = PTHREAD_MUTEX_INITIALIZER, .count = count};
    for (int i = 0; i < count; i++) {
        weights->tensors[i] = (lb_tensor){device, weights, shapes[i], NULL};
        weights->bytes += device->backend->tensor_bytes(device, &shapes[i]);
    }
    if (device->is_meta || ensure_allocated(weights)) return weights;
    lb_weights_destroy(weights);
    return NULL;
}

lb_tensor *lb_weights_tensor(lb_weights *weights, int32_t index) {
    if (in_range(index, weights->count)) return &weights->tensors[index];
    fail("there is no tensor %d", index);
    return NULL;
}

size_t lb_weights_bytes(const lb_weights *weights) { return weights->bytes; }

void lb_weights_unload(lb_weights *weights) {
    const backend *table = weights->device->backend;
    if (!weights->memory) return;
    if (table->decommit) table->decommit(weights->device, weights->memory, weights->bytes);
    else release(weights);
}

void lb_weights_destroy(lb_weights *weights) {
    if (!weights) return;
    release(weights);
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
    if (!ensure_allocated(tensor->owner)) return false;
    return tensor->device->backend->upload(tensor, first_row, (int)rows, data);
}
