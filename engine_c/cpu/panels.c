#include "cpu/panels.h"

/* Q5_0 and Q5_1 keep weight i's fifth bit at bit i. Kernels want it at bit i / 4 of byte i % 4, in
 * the byte that the weight's nibble takes. */
static void spread_fifth_bits(uint8_t bytes[4]) {
    uint32_t bits;
    memcpy(&bits, bytes, sizeof bits);
    for (int i = 0; i < 4; i++) {
        uint32_t selected = bits >> i & 0x11111111;
        selected = (selected | selected >> 3) & 0x03030303;
        /* The multiplication gathers the four pairs of bits in the top byte. */
        bytes[i] = (uint8_t)(selected * 0x01041040 >> 24);
    }
}

static void gather_fifth_bits(uint8_t bytes[4]) {
    uint32_t bits = 0;
    for (int i = 0; i < 32; i++) bits |= (uint32_t)(bytes[i % 4] >> i / 4 & 1) << i;
    memcpy(bytes, &bits, sizeof bits);
}

/* Q6_K keeps four bits of a weight in one place and two in another. Kernels want a group's first
 * three quads (four neighbouring codes) whole, in the low six bits of three words' bytes, and its
 * fourth quad in their top bits. */
enum { Q6_WORDS = 48, LOW_TWO_BITS = 0x03030303 };

INLINE int low_word(int quad) { return quad / 32 * 16 + quad % 16; }
INLINE int low_shift(int quad) { return quad / 16 % 2 * 4; }
INLINE int high_word(int quad) { return 32 + quad / 32 * 8 + quad % 8; }
INLINE int high_shift(int quad) { return quad / 8 % 4 * 2; }

static void join_q6_codes(uint8_t *words) {
    uint32_t split[Q6_WORDS], quads[64], joined[Q6_WORDS];
    memcpy(split, words, sizeof split);
#pragma GCC unroll 64
    for (int q = 0; q < 64; q++)
        quads[q] = (split[low_word(q)] >> low_shift(q) & 0x0f0f0f0f) |
                   (split[high_word(q)] >> high_shift(q) & LOW_TWO_BITS) << 4;
#pragma GCC unroll 48
    for (int i = 0; i < Q6_WORDS; i++)
        joined[i] = quads[i / 3 * 4 + i % 3] | (quads[i / 3 * 4 + 3] >> i % 3 * 2 & LOW_TWO_BITS)
                                                   << 6;
    memcpy(words, joined, sizeof joined);
}

static void split_q6_codes(uint8_t *words) {
    uint32_t joined[Q6_WORDS];
    uint32_t quads[64] = {0};
    uint32_t split[Q6_WORDS] = {0};
    memcpy(joined, words, sizeof joined);
    for (int i = 0; i < Q6_WORDS; i++) {
        quads[i / 3 * 4 + i % 3] = joined[i] & 0x3f3f3f3f;
        quads[i / 3 * 4 + 3] |= (joined[i] >> 6 & LOW_TWO_BITS) << i % 3 * 2;
    }
    for (int q = 0; q < 64; q++) {
        split[low_word(q)] |= (quads[q] & 0x0f0f0f0f) << low_shift(q);
        split[high_word(q)] |= (quads[q] >> 4 & LOW_TWO_BITS) << high_shift(q);
    }
    memcpy(words, split, sizeof split);
}

typedef enum { PACK, UNPACK } direction;

INLINE void copy_field(direction way, uint8_t *gguf, uint8_t *packed, size_t bytes) {
    if (way == PACK) memcpy(packed, gguf, bytes);
    else memcpy(gguf, packed, bytes);
}

/* Copies one row's block between GGUF's layout and its lane of a panel's block. */
INLINE void copy_block(int type, uint8_t *gguf, uint8_t *packed, int panel, int lane,
                       direction way) {
    const format f = FORMATS[type];
    const int word_count = (f.bytes - 2 * f.halves) / 4;
    uint8_t *halves = gguf + (f.halves_last ? 4 * word_count : 0);
    uint8_t *words = gguf + (f.halves_last ? 0 : 2 * f.halves);
    for (int i = 0; i < f.halves; i++)
        copy_field(way, halves + 2 * i, packed + 2 * (i * panel + lane), 2);
    uint8_t joined[sizeof(q6_k_block)];
    if (type == LB_Q6_K && way == PACK) {
        memcpy(joined, words, sizeof joined);
        join_q6_codes(joined);
        words = joined;
    }
    uint8_t *lane_words = packed + 2 * f.halves * panel + 4 * lane;
#pragma GCC unroll 64
    for (int i = 0; i < word_count; i++)
        copy_field(way, words + 4 * i, lane_words + 4 * i * panel, 4);
    if (type == LB_Q6_K && way == UNPACK) split_q6_codes(words);
    if (type == LB_Q5_0 || type == LB_Q5_1) {
        if (way == PACK) spread_fifth_bits(lane_words);
        else gather_fifth_bits(words);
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
