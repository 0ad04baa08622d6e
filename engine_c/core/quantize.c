/* The quantisers. Each takes 256 weights and writes the blocks that hold them. */
#include "core/formats.h"

/* This many groups are fitted side by side, which lets the compiler vectorise across them. */
enum { GROUPS = 8 };

/* The search tries grids with up to one level more or fewer, in this many steps each way. */
enum { SEARCH_STEPS = 7 };

enum { MAX_ROW_LENGTH = 1 << 30 };

typedef struct {
    float scale[GROUPS], offset[GROUPS]; /* weight = scale * code + offset */
} group_fit;

static float safe_inverse(float x) { return fabsf(x) > 1e-30f ? 1 / x : 0; }

static float round_clamped(float x, float lowest, float highest) {
    x = x > lowest ? x : lowest;
    x = x < highest ? x : highest;
    return x + 0x1.8p23f - 0x1.8p23f; /* The sum has no fraction bits, so it is rounded. */
}

/* Fits groups of `size` weights to the codes lowest..highest, with an offset of at most zero if
 * codes are unsigned. It rounds to grids of several step sizes, refits each by least squares, and
 * keeps the best. Large weights count for more, because the model's output depends more on them. */
INLINE group_fit fit_groups(const float *weights, int size, float lowest, float highest) {
    const bool has_offset = lowest == 0;
    float x[BLOCK][GROUPS], importance[BLOCK][GROUPS];
    float range[GROUPS], base[GROUPS];
    /* All sums are weighted by importance: w is of 1, x of the weights, and c of their codes. */
    float sum_w[GROUPS] = {0};
    float sum_x[GROUPS] = {0};
    for (int g = 0; g < GROUPS; g++) {
        float min = 0;
        float max = 0;
        float squares = 0;
        for (int i = 0; i < size; i++) {
            const float value = weights[g * size + i];
            x[i][g] = value;
            min = value < min ? value : min;
            max = value > max ? value : max;
            squares += value * value;
        }
        float rms = sqrtf(squares / (float)size);
        for (int i = 0; i < size; i++) {
            importance[i][g] = rms + fabsf(x[i][g]);
            sum_w[g] += importance[i][g];
            sum_x[g] += importance[i][g] * x[i][g];
        }
        base[g] = has_offset ? min : 0;
        /* Signed codes reach further below zero, so the largest weight goes to that side. */
        const float signed_range = max > -min ? -max : -min;
        range[g] = has_offset ? max - min : signed_range;
    }

    group_fit best = {0};
    float best_gain[GROUPS] = {0};
    for (int trial = -SEARCH_STEPS; trial <= SEARCH_STEPS; trial++) {
        float steps = (has_offset ? highest : -lowest) + (float)trial / SEARCH_STEPS;
        float inverse_scale[GROUPS];
        float sum_c[GROUPS] = {0};
        float sum_cc[GROUPS] = {0};
        float sum_cx[GROUPS] = {0};
        for (int g = 0; g < GROUPS; g++) inverse_scale[g] = steps * safe_inverse(range[g]);
        for (int i = 0; i < size; i++)
#pragma GCC unroll 1 /* Unrolling would keep GCC from vectorising this loop. */
            for (int g = 0; g < GROUPS; g++) {
                float code = round_clamped((x[i][g] - base[g]) * inverse_scale[g], lowest, highest);
                sum_c[g] += importance[i][g] * code;
                sum_cc[g] += importance[i][g] * code * code;
                sum_cx[g] += importance[i][g] * code * x[i][g];
            }
        for (int g = 0; g < GROUPS; g++) {
            const float determinant = sum_w[g] * sum_cc[g] - sum_c[g] * sum_c[g];
            float offset = base[g];
            if (has_offset && determinant > 0)
                offset = (sum_cc[g] * sum_x[g] - sum_c[g] * sum_cx[g]) / determinant;
            offset = offset < 0 ? offset : 0;
            float scale = (sum_cx[g] - offset * sum_c[g]) * safe_inverse(sum_cc[g]);
            /* At a least-squares fit, the error is a constant less this. */
            float gain = scale * sum_cx[g] + offset * sum_x[g];
            if (gain > best_gain[g]) {
                best_gain[g] = gain;
                best.scale[g] = scale;
                best.offset[g] = offset;
            }
        }
    }
    return best;
}

/* Returns the value of largest magnitude, with its sign. */
static float signed_max(const float *values, int count) {
    float found = 0;
    for (int i = 0; i < count; i++) found = fabsf(values[i]) > fabsf(found) ? values[i] : found;
    return found;
}

static void quantize_q8_0(const float *x, q8_0_block *out) {
    for (int b = 0; b < GROUPS; b++, x += BLOCK) {
        out[b].scale = to_half(fabsf(signed_max(x, BLOCK)) / 127);
        float inverse_scale = safe_inverse(from_half(out[b].scale));
        for (int i = 0; i < BLOCK; i++)
            out[b].codes[i] = (int8_t)round_clamped(x[i] * inverse_scale, -127, 127);
    }
}

static void quantize_q5_0(const float *x, q5_0_block *out) {
    group_fit groups = fit_groups(x, BLOCK, -16, 15);
    for (int b = 0; b < GROUPS; b++, x += BLOCK) {
        out[b] = (q5_0_block){.scale = to_half(groups.scale[b])};
        float inverse_scale = safe_inverse(from_half(out[b].scale));
        for (int i = 0; i < BLOCK; i++) {
            int code = (int)round_clamped(x[i] * inverse_scale, -16, 15) + 16;
            out[b].nibbles[i % 16] |= (uint8_t)((code & 15) << i / 16 * 4);
            out[b].fifth_bits[i / 8] |= (uint8_t)(code >> 4 << i % 8);
        }
    }
}

/* Stores what k_scale and k_min read. */
static void pack_k_scale(uint8_t groups[12], int group, int scale, int min) {
    uint8_t *packed = groups + group % 4;
    if (group < 4) {
        packed[0] |= (uint8_t)scale;
        packed[4] |= (uint8_t)min;
    } else {
        packed[0] |= (uint8_t)(scale >> 4 << 6);
        packed[4] |= (uint8_t)(min >> 4 << 6);
        packed[8] |= (uint8_t)((scale & 15) | (min & 15) << 4);
    }
}

static void quantize_q4_k(const float *x, q4_k_block *out) {
    group_fit groups = fit_groups(x, BLOCK, 0, 15);
    *out = (q4_k_block){.scale = to_half(fabsf(signed_max(groups.scale, GROUPS)) / 63),
                        .min_scale = to_half(fabsf(signed_max(groups.offset, GROUPS)) / 63)};
    float unit = from_half(out->scale);
    float min_unit = from_half(out->min_scale);
    for (int g = 0; g < GROUPS; g++, x += BLOCK) {
        int scale = (int)round_clamped(groups.scale[g] * safe_inverse(unit), 0, 63);
        int min = (int)round_clamped(-groups.offset[g] * safe_inverse(min_unit), 0, 63);
        pack_k_scale(out->groups, g, scale, min);
        float inverse_scale = safe_inverse(unit * (float)scale);
        float minimum = min_unit * (float)min;
        for (int i = 0; i < BLOCK; i++) {
            int code = (int)round_clamped((x[i] + minimum) * inverse_scale, 0, 15);
            out->nibbles[g / 2 * 32 + i] |= (uint8_t)(code << g % 2 * 4);
        }
    }
}

static void quantize_q6_k(const float *x, q6_k_block *out) {
    float scales[2 * GROUPS];
    for (int part = 0; part < 2; part++) {
        group_fit groups = fit_groups(x + 128 * part, 16, -32, 31);
        memcpy(scales + GROUPS * part, groups.scale, sizeof groups.scale);
    }
    *out = (q6_k_block){.scale = to_half(signed_max(scales, 2 * GROUPS) / -128)};
    float unit = from_half(out->scale);
    for (int g = 0; g < 2 * GROUPS; g++) {
        out->groups[g] = (int8_t)round_clamped(scales[g] * safe_inverse(unit), -128, 127);
        float inverse_scale = safe_inverse(unit * out->groups[g]);
        for (int i = 16 * g; i < 16 * g + 16; i++) {
            int code = (int)round_clamped(x[i] * inverse_scale, -32, 31) + 32;
            out->nibbles[i / 128 * 64 + i % 64] |= (uint8_t)((code & 15) << i / 64 % 2 * 4);
            out->high_bits[i / 128 * 32 + i % 32] |= (uint8_t)(code >> 4 << i / 32 % 4 * 2);
        }
    }
}

static bool convert_row(int from, const char *row, int columns, int to, char *out) {
    for (int done = 0; done < columns; done += SUPER_BLOCK) {
        const int count = imin(columns - done, SUPER_BLOCK);
        float x[SUPER_BLOCK] = {0};
        union {
            float f32[SUPER_BLOCK];
            q8_0_block q8_0[GROUPS];
            q5_0_block q5_0[GROUPS];
            q4_k_block q4_k;
            q6_k_block q6_k;
        } blocks;
        dequantize(from, row, row + row_bytes(from, done), count, x);
        switch (to) {
        case LB_F32: memcpy(blocks.f32, x, sizeof x); break;
        case LB_Q8_0: quantize_q8_0(x, blocks.q8_0); break;
        case LB_Q5_0: quantize_q5_0(x, blocks.q5_0); break;
        case LB_Q4_K: quantize_q4_k(x, &blocks.q4_k); break;
        case LB_Q6_K: quantize_q6_k(x, &blocks.q6_k); break;
        default: return fail("there is no quantiser for %s", FORMATS[to].name);
        }
        memcpy(out + row_bytes(to, done), &blocks, row_bytes(to, count));
    }
    return true;
}

bool lb_convert(int32_t from, const void *data, size_t size, int32_t columns, int32_t to, void *out,
                size_t out_size) {
    REQUIRE(in_range(from, LB_TYPE_COUNT) && in_range(to, LB_TYPE_COUNT), "unknown weight type");
    REQUIRE(columns > 0 && columns <= MAX_ROW_LENGTH && columns % FORMATS[from].columns == 0 &&
                columns % FORMATS[to].columns == 0,
            "rows of %d are not whole blocks", columns);
    const size_t from_bytes = row_bytes(from, columns);
    const size_t to_bytes = row_bytes(to, columns);
    REQUIRE(size % from_bytes == 0 && out_size == size / from_bytes * to_bytes,
            "%zu bytes of %s do not make %zu bytes of %s", size, FORMATS[from].name, out_size,
            FORMATS[to].name);
    for (size_t row = 0; row < size / from_bytes; row++)
        if (!convert_row(from, (const char *)data + row * from_bytes, columns, to,
                         (char *)out + row * to_bytes))
            return false;
    return true;
}
