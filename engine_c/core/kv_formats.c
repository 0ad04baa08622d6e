#include "core/kv_formats.h"

INLINE void butterflies(float *x, int size, int reach) {
    for (int start = 0; start < size; start += 2 * reach)
        for (int i = start; i < start + reach; i++) {
            const float a = x[i], b = x[i + reach];
            x[i] = a + b;
            x[i + reach] = a - b;
        }
}

/* On the largest runs of a power of two that make up the head. */
static void hadamard(float *x, int size) {
    butterflies(x, size, 1);
    butterflies(x, size, 2);
    butterflies(x, size, 4);
    butterflies(x, size, 8);
    for (int reach = 16; reach < (size & -size); reach *= 2) butterflies(x, size, reach);
}

static void flip_and_normalize(float *x, int size) {
    for (int i = 0; i < size; i++) x[i] *= rotation_factor(i, size);
}

void rotate_for(int type, float *head, int size) {
    if (type == LB_KV_F16) return;
    flip_and_normalize(head, size);
    hadamard(head, size);
}

void unrotate_for(int type, float *head, int size) {
    if (type == LB_KV_F16) return;
    hadamard(head, size);
    flip_and_normalize(head, size);
}
