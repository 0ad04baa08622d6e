#include "core/kv_formats.h"

INLINE void butterflies(float *x, int size, int distance) {
    for (int start = 0; start < size; start += 2 * distance)
        for (int i = start; i < start + distance; i++) {
            const float a = x[i];
            const float b = x[i + distance];
            x[i] = a + b;
            x[i + distance] = a - b;
        }
}

/* Transforms each run of the head. A run is the largest power of two that divides `size`, and is at
 * least 32. The first stages have constant distances, so that the compiler can vectorise them. */
static void hadamard(float *x, int size) {
    butterflies(x, size, 1);
    butterflies(x, size, 2);
    butterflies(x, size, 4);
    butterflies(x, size, 8);
    for (int distance = 16; distance < hadamard_size(size); distance *= 2)
        butterflies(x, size, distance);
}

static void flip_and_normalize(float *x, int size) {
    for (int i = 0; i < size; i++) x[i] *= rotation_factor(i, size);
}

void rotate_for(int type, float *head, int size) {
    if (!is_quantized_kv(type)) return;
    flip_and_normalize(head, size);
    hadamard(head, size);
}

void unrotate_for(int type, float *head, int size) {
    if (!is_quantized_kv(type)) return;
    hadamard(head, size);
    flip_and_normalize(head, size);
}
