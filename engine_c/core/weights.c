/* Tensors, and the memory that they share. */
#include <stdlib.h>

#include "core/backend.h"
#include "core/formats.h"

struct lb_weights {
    lb_device *device;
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
        REQUIRE(s->rows > 0 && s->rows <= MAX_WIDTH && s->columns > 0 && s->columns <= MAX_WIDTH,
                "tensor %d cannot be %d x %d", i, s->rows, s->columns);
        REQUIRE(s->columns % FORMATS[s->type].columns == 0,
                "tensor %d has rows of %d, which are not whole %s blocks", i, s->columns,
                FORMATS[s->type].name);
        REQUIRE(!s->is_vector || (s->type == LB_F32 && s->rows == 1),
                "tensor %d is a vector, so it must be one row of F32", i);
    }
    return true;
}

lb_weights *lb_weights_create(lb_device *device, const lb_shape *shapes, int32_t count) {
    if (!validate_shapes(shapes, count)) return NULL;
    lb_weights *weights = new_array(1, sizeof *weights + (size_t)count * sizeof(lb_tensor));
    if (!weights) return NULL;
    weights->device = device;
    weights->count = count;
    for (int i = 0; i < count; i++)
        weights->bytes += device->backend->tensor_bytes(device, &shapes[i]);
    char *next = weights->memory = device->backend->allocate(device, weights->bytes);
    if (!next) {
        free(weights);
        return NULL;
    }
    hold(device);
    for (int i = 0; i < count; i++) {
        weights->tensors[i] = (lb_tensor){device, shapes[i], next};
        next += device->backend->tensor_bytes(device, &shapes[i]);
    }
    return weights;
}

lb_tensor *lb_weights_tensor(lb_weights *weights, int32_t index) {
    if (in_range(index, weights->count)) return &weights->tensors[index];
    fail("there is no tensor %d", index);
    return NULL;
}

void lb_weights_forget(lb_weights *weights) {
    weights->device->backend->forget(weights->device, weights->memory, weights->bytes);
}

void lb_weights_destroy(lb_weights *weights) {
    if (!weights) return;
    weights->device->backend->release(weights->device, weights->memory, weights->bytes);
    lb_device_close(weights->device);
    free(weights);
}

bool lb_tensor_write(lb_tensor *tensor, int32_t first_row, const void *data, size_t size) {
    const lb_shape *shape = &tensor->shape;
    size_t row = row_bytes(shape->type, shape->columns);
    REQUIRE(size % row == 0, "%zu bytes are not whole rows of %zu", size, row);
    REQUIRE(in_range(first_row, shape->rows) && size / row <= (size_t)(shape->rows - first_row),
            "%zu rows from row %d do not fit in %d", size / row, first_row, shape->rows);
    tensor->device->backend->upload(tensor, first_row, (int)(size / row), data);
    return lb_device_is_sound(tensor->device);
}
