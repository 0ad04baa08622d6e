#include "cpu/panels.h"

#include "cpu/block_words.h"

enum { MAX_WORDS = sizeof(q6_k_block) / 4 };

INLINE void copy_field(direction way, void *gguf, void *packed, int bytes) {
    if (way == PACK) memcpy(packed, gguf, (size_t)bytes);
    else memcpy(gguf, packed, (size_t)bytes);
}

/* Copies one row's block between GGUF's layout and its lane of a panel's block. */
INLINE void copy_block(int type, uint8_t *gguf, uint8_t *packed, int panel, int lane,
                       direction way) {
    const format f = FORMATS[type];
    const int word_bytes = f.bytes - f.narrow_bytes;
    uint8_t *narrow = gguf + (f.narrow_last ? word_bytes : 0);
    const int size = imin(2, f.narrow_bytes);
    for (int at = 0; at < f.narrow_bytes; at += size)
        copy_field(way, narrow + at, packed + at * panel + size * lane, size);

    uint8_t *gguf_words = gguf + (f.narrow_last ? 0 : f.narrow_bytes);
    uint8_t *lane_words = packed + f.narrow_bytes * panel + 4 * lane;
    uint32_t words[MAX_WORDS];
    if (way == PACK) {
        memcpy(words, gguf_words, (size_t)word_bytes);
        move_bits(type, words, PACK);
    }
#pragma GCC unroll 64
    for (int i = 0; i < word_bytes / 4; i++)
        copy_field(way, words + i, lane_words + 4 * i * panel, 4);
    if (way == UNPACK) {
        move_bits(type, words, UNPACK);
        memcpy(gguf_words, words, (size_t)word_bytes);
    }
}

INLINE void pack_as(int type, lb_tensor *matrix, int panel, int first_row, int rows,
                    uint8_t *data) {
    const format f = FORMATS[type];
    const size_t stride = row_bytes(type, matrix->shape.columns);
    for (int row = first_row, lanes; row < first_row + rows; row += lanes) {
        const int first_lane = row % panel;
        lanes = imin(panel - first_lane, first_row + rows - row);
        uint8_t *packed = (uint8_t *)matrix->data + (size_t)(row - first_lane) * stride;
        uint8_t *gguf = data + (size_t)(row - first_row) * stride;
        const size_t header = header_bytes(type);
        if (header)
            for (int i = 0; i < lanes; i++)
                memcpy(packed + header * (size_t)(first_lane + i), gguf + (size_t)i * stride,
                       header);
        for (size_t at = header; at < stride; at += (size_t)f.bytes)
            for (int i = 0; i < lanes; i++)
                copy_block(type, gguf + (size_t)i * stride + at, packed + at * (size_t)panel, panel,
                           first_lane + i, PACK);
    }
}

void pack_rows(lb_tensor *matrix, int panel, int first_row, int rows, const void *data) {
    switch (matrix->shape.type) {
#define PACK_CASE(name, ...)                                                                       \
    case LB_##name: pack_as(LB_##name, matrix, panel, first_row, rows, (uint8_t *)data); break;
        WEIGHT_TYPES(PACK_CASE)
#undef PACK_CASE
    }
}

void read_row(const lb_tensor *matrix, int panel, int row, float *out) {
    const int type = matrix->shape.type;
    const int columns = matrix->shape.columns;
    const format f = FORMATS[type];
    uint8_t *packed =
        (uint8_t *)matrix->data + (size_t)(row / panel) * panel_bytes(&matrix->shape, panel);
    const uint8_t *header = packed + header_bytes(type) * (size_t)(row % panel);
    packed += header_bytes(type) * (size_t)panel;
    for (int column = 0; column < columns; column += SUPER_BLOCK) {
        uint8_t gguf[SUPER_BLOCK * sizeof(float)];
        const int count = imin(SUPER_BLOCK, columns - column);
        for (int block = 0; block < count / f.columns; block++) {
            copy_block(type, gguf + block * f.bytes, packed, panel, row % panel, UNPACK);
            packed += panel * f.bytes;
        }
        dequantize(type, header, gguf, count, out + column);
    }
}
