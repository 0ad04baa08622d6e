/* Tensors, and the memory that they share. */
#include <pthread.h>
#include <stdlib.h>

#include "core/backend.h"
#include "core/formats.h"

struct lb_weights {
    lb_device *device;
    pthread_mutex_t placing;
    void *memory;
    size_t bytes;
    int count;
    lb_tensor tensors[];
};

static bool validate_shapes(const lb_shape *shapes, int count) {
    REQUIRE(count > 0 && count <= MAX_ROWS, "cannot hold %d tensors", count);
    for (int i = 0; i < count; i++) {
        const lb_shape *s = &shapes[i];
        REQUIRE(in_range(s->type, LB_TYPE_COUNT), "tensor %d has an unknown type", i);
        REQUIRE(s->rows > 0 && s->rows <= MAX_WIDTH && s->columns > 0 &&
                    s->columns <= (s->is_vector ? MAX_WIDTH : MAX_COLUMNS),
                "tensor %d cannot be %d x %d", i, s->rows, s->columns);
        REQUIRE(s->columns % FORMATS[s->type].columns == 0,
                "tensor %d has rows of %d, which are not whole %s blocks", i, s->columns,
                FORMATS[s->type].name);
        REQUIRE(!s->is_vector || (s->type == LB_F32 && s->rows == 1),
                "tensor %d is a vector, so it must be one row of F32", i);
    }
    return true;
}

static void point_at(lb_weights *weights, char *memory) {
    weights->memory = memory;
    for (lb_tensor *t = weights->tensors; t < weights->tensors + weights->count; t++) {
        t->data = memory;
        if (memory) memory += t->device->backend->tensor_bytes(t->device, &t->shape);
    }
}

/* Gives the tensors memory, unless they have it. */
static bool place(lb_weights *weights) {
    pthread_mutex_lock(&weights->placing);
    if (!weights->memory)
        point_at(weights, weights->device->backend->allocate(weights->device, weights->bytes));
    const bool is_placed = weights->memory;
    pthread_mutex_unlock(&weights->placing);
    return is_placed;
}

static void release(lb_weights *weights) {
    if (weights->memory)
        weights->device->backend->release(weights->device, weights->memory, weights->bytes);
    point_at(weights, NULL);
}

lb_weights *lb_weights_create(lb_device *device, const lb_shape *shapes, int32_t count) {
    if (!validate_shapes(shapes, count)) return NULL;
    lb_weights *weights = new_array(1, sizeof *weights + (size_t)count * sizeof(lb_tensor));
    if (!weights) return NULL;
    hold(device);
    *weights = (lb_weights){.device = device, .placing = PTHREAD_MUTEX_INITIALIZER, .count = count};
    for (int i = 0; i < count; i++) {
        weights->tensors[i] = (lb_tensor){device, weights, shapes[i], NULL};
        weights->bytes += device->backend->tensor_bytes(device, &shapes[i]);
    }
    if (place(weights)) return weights;
    lb_weights_destroy(weights);
    return NULL;
}

lb_tensor *lb_weights_tensor(lb_weights *weights, int32_t index) {
    if (in_range(index, weights->count)) return &weights->tensors[index];
    fail("there is no tensor %d", index);
    return NULL;
}

void lb_weights_unload(lb_weights *weights) {
    const backend *own = weights->device->backend;
    if (own->forget) own->forget(weights->device, weights->memory, weights->bytes);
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
    size_t row = row_bytes(shape->type, shape->columns);
    REQUIRE(size % row == 0, "%zu bytes are not whole rows of %zu", size, row);
    REQUIRE(in_range(first_row, shape->rows) && size / row <= (size_t)(shape->rows - first_row),
            "%zu rows from row %d do not fit in %d", size / row, first_row, shape->rows);
    if (!place(tensor->owner)) return false;
    return tensor->device->backend->upload(tensor, first_row, (int)(size / row), data);
}
