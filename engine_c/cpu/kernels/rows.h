/* The kernels that work along one row. A short last vector is padded and takes the same path, so
 * that an element's result does not depend on where it stands. */
#pragma once

/* Returns exp(x) for x <= 0, to within two units in the last place. Results too small to matter in
 * a sum become zero, because subnormal products are slow on some CPUs. */
INLINE vf exp_of_negative(vf x) {
    const vi negligible = x < -60.0f;
    x = vf_max(vf_splat(-60), x);
    const vi exponent = vi_round(x * 0x1.715476p0f); /* log2(e) */
    const vf n = vf_from_ints(exponent);
    /* r is x - n ln 2, with ln 2 in two parts of which the first multiplies exactly. */
    const vf r = vf_fma(n, vf_splat(-0x1.7f7d1cp-20f), vf_fma(n, vf_splat(-0x1.62e4p-1f), x));
    static const float TAYLOR[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    vf sum = vf_splat(1 / 5040.f);
    UNROLLED (int i = 0; i < 7; i++) sum = vf_fma(sum, r, vf_splat(TAYLOR[i]));
    return vf_select(negligible, vf_splat(0), sum * (vf)vi_shift_left(exponent + 127, 23));
}

static float max(const float *x, int count) {
    vf largest = vf_splat(-INFINITY);
    int i = 0;
    for (; i + LANES <= count; i += LANES) largest = vf_max(largest, vf_load(x + i));
    if (i < count) largest = vf_max(largest, vf_first(vf_load(x + i), count - i, -INFINITY));
    return vf_reduce_max(largest);
}

static float exp_sum(float *out, const float *x, int count, float row_max, float scale) {
    vf sum = {0};
    for (int i = 0; i < count; i += LANES) {
        vf y = exp_of_negative((vf_load(x + i) - row_max) * scale);
        if (count - i < LANES) y = vf_first(y, count - i, 0);
        vf_store(out + i, y);
        sum += y;
    }
    return vf_reduce_add(sum);
}

/* Returns the vector at `x`, with `fill` beyond its first `count` values. */
INLINE vf load_padded(const float *x, int count, float fill) {
    return count < LANES ? vf_first(vf_load(x), count, fill) : vf_load(x);
}

/* Returns 1 / sqrt(mean((x - center)^2) + epsilon). */
INLINE float norm_scale(const float *x, int count, float center, float epsilon) {
    vf squares = {0};
    for (int i = 0; i < count; i += LANES) {
        const vf v = load_padded(x + i, count - i, center) - center;
        squares = vf_fma(v, v, squares);
    }
    return 1 / sqrtf(vf_reduce_add(squares) / (float)count + epsilon);
}

static void rms_norm(float *out, const float *x, const float *weight, int count, float epsilon) {
    const float scale = norm_scale(x, count, 0, epsilon);
    for (int i = 0; i < count; i += LANES)
        vf_store(out + i, vf_load(x + i) * scale * vf_load(weight + i));
}

static void layer_norm(float *out, const float *x, const float *weight, const float *bias,
                       int count, float epsilon) {
    vf sums = {0};
    for (int i = 0; i < count; i += LANES) sums += load_padded(x + i, count - i, 0);
    const float mean = vf_reduce_add(sums) / (float)count;
    const float scale = norm_scale(x, count, mean, epsilon);
    for (int i = 0; i < count; i += LANES)
        vf_store(out + i,
                 vf_fma((vf_load(x + i) - mean) * scale, vf_load(weight + i), vf_load(bias + i)));
}

/* The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, good to 1e-7. */
INLINE vf exact_gelu(vf x) {
    static const float TERMS[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f, 0};
    const vf t = 1 / (1 + 0.2316419f * vf_abs(x));
    vf sum = vf_splat(1.330274429f);
    UNROLLED (int i = 0; i < 5; i++) sum = vf_fma(sum, t, vf_splat(TERMS[i]));
    const vf density = 0.39894228f * exp_of_negative(-0.5f * x * x);
    return x * vf_select(x < 0, density * sum, 1 - density * sum);
}

/* Returns x * sigmoid(y). */
INLINE vf times_sigmoid(vf x, vf y) {
    const vf e = exp_of_negative(-vf_abs(y));
    return vf_select(y < 0, x * e, x) / (1 + e);
}

/* The tanh form of GELU is x * sigmoid(2 sqrt(2 / pi) * (x + 0.044715 x^3)). */
static void activate(float *x, int count, int activation) {
    for (int i = 0; i < count; i += LANES) {
        vf v = vf_load(x + i);
        switch ((lb_activation)activation) {
        case LB_SILU: v = times_sigmoid(v, v); break;
        case LB_GELU: v = times_sigmoid(v, 1.5957691f * (v + 0.044715f * v * v * v)); break;
        case LB_EXACT_GELU: v = exact_gelu(v); break;
        case LB_QUICK_GELU: v = times_sigmoid(v, 1.702f * v); break;
        case LB_SIGMOID: v = times_sigmoid(vf_splat(1), v); break;
        case LB_TANH: v = times_sigmoid(vf_splat(2), 2 * v) - 1; break;
        case LB_SOFTPLUS: /* Models apply this to only a few values a row. */
            for (int lane = 0; lane < LANES; lane++) v[lane] = softplus(v[lane]);
            break;
        case LB_IDENTITY:
        case LB_SOFTMAX: return;
        }
        vf_store(x + i, v);
    }
}

static void to_halves(half *out, const float *x, int count) {
    for (int i = 0; i < count; i += LANES) vf_store_halves(out + i, vf_load(x + i));
}

/* Writes `count` codes and the sum of each `group` of them, and returns their scale. */
INLINE float quantize(int8_t *codes, int32_t *sums, const float *x, int count, int group) {
    vf magnitudes = {0};
    for (int i = 0; i < count; i += LANES) magnitudes = vf_max(magnitudes, vf_abs(vf_load(x + i)));
    const float largest = vf_reduce_max(magnitudes);
    const float inverse_scale = largest > 1e-30f ? 127 / largest : 0;
    for (int start = 0; start < count; start += group) {
        vu sum = {0};
        for (int i = start; i < start + group; i += LANES) {
            const vi rounded = vi_round(vf_load(x + i) * inverse_scale);
            vi_store_bytes(codes + i, rounded);
            sum += (vu)rounded;
        }
        /* Only 16 bits are kept, so that the sum still converts after a NaN. Small sums are exact
         * as floats. */
        *sums++ = (int32_t)vf_reduce_add(vf_from_ints(vi_shift_left((vi)sum, 16) >> 16));
    }
    return largest / 127;
}

static void quantize_blocks(input_block *out, const float *x, int count) {
    for (int i = 0; i < count; i += BLOCK, out++) {
        int32_t sums[2];
        out->scale = quantize(out->codes, sums, x + i, BLOCK, 16);
        out->negated_sum = -sums[0] - sums[1];
        out->negated_sum_of_16 = -sums[0];
    }
}

static void quantize_super_blocks(input_super_block *out, const float *x, int count) {
    for (int i = 0; i < count; i += SUPER_BLOCK, out++) {
        int32_t sums[16];
        out->scale = quantize(out->codes, sums, x + i, SUPER_BLOCK, 16);
        out->sum = 0;
        for (int g = 0; g < 16; g++) {
            out->sums_of_16[g] = (int16_t)sums[g];
            out->sum += sums[g];
        }
        for (int g = 0; g < 8; g++) out->sums_of_32[g] = (int16_t)(sums[2 * g] + sums[2 * g + 1]);
        compute_start_sums(out);
    }
}
