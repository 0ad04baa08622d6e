/* Quantisers. Each takes 256 weights and writes the blocks that hold them. */
#include "core/formats.h"

enum { GROUPS = 8 }; /* fitted side by side, which lets the compiler vectorise across them */

typedef struct {
    float scale[GROUPS], offset[GROUPS]; /* weight = scale * code + offset */
} fit;

static float inverse(float x) { return fabsf(x) > 1e-30f ? 1 / x : 0; }

static float nearest(float x, float lowest, float highest) {
    x = x > lowest ? x : lowest;
    x = x < highest ? x : highest;
    return x + 0x1.8p23f - 0x1.8p23f; /* the sum has no fraction bits */
}

/* Fits groups of `size` weights to the codes lowest..highest, with an offset of at most zero if
 * codes are unsigned. Rounds to grids of several pitches, refits each by least squares, and keeps
 * the best. Large weights count for more, because the model's output depends more on them. */
INLINE fit fit_groups(const float *weights, int size, float lowest, float highest) {
    const bool has_offset = lowest == 0;
    float x[BLOCK][GROUPS], w[BLOCK][GROUPS];
    float reach[GROUPS], floor[GROUPS], sum_w[GROUPS] = {0}, sum_x[GROUPS] = {0};
    for (int g = 0; g < GROUPS; g++) {
        float min = 0, max = 0, squares = 0;
        for (int i = 0; i < size; i++) {
            float value = x[i][g] = weights[g * size + i];
            min = value < min ? value : min;
            max = value > max ? value : max;
            squares += value * value;
        }
        float rms = sqrtf(squares / (float)size);
        for (int i = 0; i < size; i++) {
            w[i][g] = rms + fabsf(x[i][g]);
            sum_w[g] += w[i][g];
            sum_x[g] += w[i][g] * x[i][g];
        }
        floor[g] = has_offset ? min : 0;
        /* Signed codes reach further below zero, so the largest weight goes to that side. */
        reach[g] = has_offset ? max - min : max > -min ? -max : -min;
    }

    fit best = {0};
    float best_gain[GROUPS] = {0};
    for (int trial = -7; trial <= 7; trial++) {
        float steps = (has_offset ? highest : -lowest) + (float)trial / 7;
        float pitch[GROUPS], sum_c[GROUPS] = {0}, sum_cc[GROUPS] = {0}, sum_cx[GROUPS] = {0};
        for (int g = 0; g < GROUPS; g++) pitch[g] = steps * inverse(reach[g]);
        for (int i = 0; i < size; i++)
#pragma GCC unroll 1 /* vectorise this loop instead */
            for (int g = 0; g < GROUPS; g++) {
                float code = nearest((x[i][g] - floor[g]) * pitch[g], lowest, highest);
                sum_c[g] += w[i][g] * code;
                sum_cc[g] += w[i][g] * code * code;
                sum_cx[g] += w[i][g] * code * x[i][g];
            }
        for (int g = 0; g < GROUPS; g++) {
            float spread = sum_w[g] * sum_cc[g] - sum_c[g] * sum_c[g];
            float offset = !has_offset  ? 0
                           : spread > 0 ? (sum_cc[g] * sum_x[g] - sum_c[g] * sum_cx[g]) / spread
                                        : floor[g];
            offset = offset < 0 ? offset : 0;
            float scale = (sum_cx[g] - offset * sum_c[g]) * inverse(sum_cc[g]);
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

/* The value of largest magnitude, with its sign. */
static float extreme(const float *values, int count) {
    float found = 0;
    for (int i = 0; i < count; i++) found = fabsf(values[i]) > fabsf(found) ? values[i] : found;
    return found;
}

static void quantize_q8_0(const float *x, q8_0_block *out) {
    for (int b = 0; b < GROUPS; b++, x += BLOCK) {
        out[b].scale = to_half(fabsf(extreme(x, BLOCK)) / 127);
        float pitch = inverse(from_half(out[b].scale));
        for (int i = 0; i < BLOCK; i++) out[b].codes[i] = (int8_t)nearest(x[i] * pitch, -127, 127);
    }
}

static void quantize_q5_0(const float *x, q5_0_block *out) {
    fit groups = fit_groups(x, BLOCK, -16, 15);
    for (int b = 0; b < GROUPS; b++, x += BLOCK) {
        out[b] = (q5_0_block){.scale = to_half(groups.scale[b])};
        float pitch = inverse(from_half(out[b].scale));
        for (int i = 0; i < BLOCK; i++) {
            int code = (int)nearest(x[i] * pitch, -16, 15) + 16;
            out[b].nibbles[i % 16] |= (uint8_t)((code & 15) << i / 16 * 4);
            out[b].fifth_bits[i / 8] |= (uint8_t)(code >> 4 << i % 8);
        }
    }
}

static void quantize_q4_k(const float *x, q4_k_block *out) {
    fit groups = fit_groups(x, BLOCK, 0, 15);
    *out = (q4_k_block){.scale = to_half(fabsf(extreme(groups.scale, GROUPS)) / 63),
                        .min_scale = to_half(fabsf(extreme(groups.offset, GROUPS)) / 63)};
    float unit = from_half(out->scale), min_unit = from_half(out->min_scale);
    for (int g = 0; g < GROUPS; g++, x += BLOCK) {
        int scale = (int)nearest(groups.scale[g] * inverse(unit), 0, 63);
        int min = (int)nearest(-groups.offset[g] * inverse(min_unit), 0, 63);
        uint8_t *packed = out->groups + g % 4;
        packed[0] |= (uint8_t)(g < 4 ? scale : scale >> 4 << 6);
        packed[4] |= (uint8_t)(g < 4 ? min : min >> 4 << 6);
        packed[8] |= (uint8_t)(g < 4 ? 0 : (scale & 15) | (min & 15) << 4);
        float pitch = inverse(unit * (float)scale), lift = min_unit * (float)min;
        for (int i = 0; i < BLOCK; i++) {
            int code = (int)nearest((x[i] + lift) * pitch, 0, 15);
            out->nibbles[g / 2 * 32 + i] |= (uint8_t)(code << g % 2 * 4);
        }
    }
}

static void quantize_q6_k(const float *x, q6_k_block *out) {
    float scales[2 * GROUPS];
    for (int part = 0; part < 2; part++) {
        fit groups = fit_groups(x + 128 * part, 16, -32, 31);
        memcpy(scales + GROUPS * part, groups.scale, sizeof groups.scale);
    }
    *out = (q6_k_block){.scale = to_half(extreme(scales, 2 * GROUPS) / -128)};
    float unit = from_half(out->scale);
    for (int g = 0; g < 2 * GROUPS; g++) {
        out->groups[g] = (int8_t)nearest(scales[g] * inverse(unit), -128, 127);
        float pitch = inverse(unit * out->groups[g]);
        for (int i = 16 * g; i < 16 * g + 16; i++) {
            int code = (int)nearest(x[i] * pitch, -32, 31) + 32;
            out->nibbles[i / 128 * 64 + i % 64] |= (uint8_t)((code & 15) << i / 64 % 2 * 4);
            out->high_bits[i / 128 * 32 + i % 32] |= (uint8_t)(code >> 4 << i / 32 % 4 * 2);
        }
    }
}

static bool convert_row(int from, const char *row, int columns, int to, char *out) {
    for (int done = 0; done < columns; done += SUPER_BLOCK) {
        const int taken = imin(columns - done, SUPER_BLOCK);
        float x[SUPER_BLOCK] = {0};
        union {
            float f32[SUPER_BLOCK];
            q8_0_block q8_0[GROUPS];
            q5_0_block q5_0[GROUPS];
            q4_k_block q4_k;
            q6_k_block q6_k;
        } blocks;
        dequantize(from, row, row + row_bytes(from, done), taken, x);
        switch (to) {
        case LB_F32: memcpy(blocks.f32, x, sizeof x); break;
        case LB_Q8_0: quantize_q8_0(x, blocks.q8_0); break;
        case LB_Q5_0: quantize_q5_0(x, blocks.q5_0); break;
        case LB_Q4_K: quantize_q4_k(x, &blocks.q4_k); break;
        case LB_Q6_K: quantize_q6_k(x, &blocks.q6_k); break;
        default: return fail("there is no quantiser for %s", FORMATS[to].name);
        }
        memcpy(out + row_bytes(to, done), &blocks, row_bytes(to, taken));
    }
    return true;
}

bool lb_convert(int32_t from, const void *data, size_t size, int32_t columns, int32_t to, void *out,
                size_t out_size) {
    REQUIRE(in_range(from, LB_TYPE_COUNT) && in_range(to, LB_TYPE_COUNT), "unknown weight type");
    REQUIRE(columns > 0 && columns <= 1 << 30 && columns % FORMATS[from].columns == 0 &&
                columns % FORMATS[to].columns == 0,
            "rows of %d are not whole blocks", columns);
    const size_t source = row_bytes(from, columns), target = row_bytes(to, columns);
    REQUIRE(size % source == 0 && out_size == size / source * target,
            "%zu bytes of %s do not make %zu bytes of %s", size, FORMATS[from].name, out_size,
            FORMATS[to].name);
    for (size_t row = 0; row < size / source; row++)
        if (!convert_row(from, (const char *)data + row * source, columns, to,
                         (char *)out + row * target))
            return false;
    return true;
}
