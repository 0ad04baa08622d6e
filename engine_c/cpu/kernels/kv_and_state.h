/* The kernels for quantised KV caches, and for the state of the gated delta rule. */
#pragma once

/* Returns what kv_level does, for each lane of one of a block's 32 columns. */
INLINE vf kv_levels(int type, const uint32_t *block, int column) {
    const int low_bits = KV_BITS[type] & ~1;
    const int bit = column * low_bits;
    const vi low =
        vi_shift_right(vi_load(block + bit / 32 * PANEL), bit % 32) & ((1 << low_bits) - 1);
    switch ((lb_kv_type)type) {
    case LB_KV_Q8_0: return vf_from_ints(low - KV_Q8_ZERO);
    case LB_KV_Q4_0: return vf_from_ints(low - KV_Q4_ZERO);
    case LB_KV_TQ3_0: {
        const vi top = vi_shift_right(vi_load(block + low_bits * PANEL), column) & 1;
        const vf centred = vf_from_ints(low | vi_shift_left(top, low_bits)) - TQ3_ZERO;
        return TQ3_LEVEL(centred);
    }
    case LB_KV_F32:
    case LB_KV_F16:
    case LB_KV_TYPE_COUNT: break;
    }
    __builtin_unreachable();
}

INLINE void dequantize_kv(int type, const kv_dequantize_args *args) {
    float column_scales[LB_PAGE_TOKENS];
    float *out = args->out;
    const int end = args->first + args->count;
    if (args->scales_by_column)
        for (int i = args->first / LANES * LANES; i < end; i += LANES)
            vf_store(column_scales + i, vf_load_halves(args->scales + i));
    for (int column = args->first; column < end;) {
        const int block = column / BLOCK;
        const uint32_t *codes = args->codes + block * KV_BITS[type] * PANEL;
        vf lane_scales[VECTORS] = {0};
        if (!args->scales_by_column)
            EACH_VECTOR lane_scales[v] =
                vf_load_halves(args->scales + block * LB_PAGE_TOKENS + v * LANES);
        const int block_end = imin(end, (block + 1) * BLOCK);
        for (; column < block_end; column++) {
            EACH_VECTOR {
                const vf scale =
                    args->scales_by_column ? vf_splat(column_scales[column]) : lane_scales[v];
                vf_store(out + v * LANES,
                         scale * kv_levels(type, codes + v * LANES, column & (BLOCK - 1)));
            }
            out += PANEL;
        }
    }
}

static void delta(const delta_rule_args *step) {
    enum { CHAINS = 4 }; /* Independent sums hide the latency of each. */
    const delta_rule_args d = *step;
    vf predicted[CHAINS][VECTORS] = {0}; /* the state times the key */
    vf outputs[CHAINS][VECTORS] = {0};
    vf update[VECTORS];
#define EACH_KEY_DIM                                                                               \
    for (int first = 0; first < d.size; first += CHAINS)                                           \
        UNROLLED (int chain = 0; chain < CHAINS; chain++)                                          \
            if (first + chain < d.size)
#define TOTAL(sums) ((sums[0][v] + sums[1][v]) + (sums[2][v] + sums[3][v]))
    EACH_KEY_DIM EACH_VECTOR {
        const int i = first + chain;
        predicted[chain][v] = vf_fma(vf_load(d.before + i * PANEL + v * LANES), vf_splat(d.key[i]),
                                     predicted[chain][v]);
    }
    EACH_VECTOR update[v] = (vf_load(d.value + v * LANES) - TOTAL(predicted) * d.decay) * d.beta;
    EACH_KEY_DIM EACH_VECTOR {
        const int i = first + chain;
        const int at = i * PANEL + v * LANES;
        const vf state = vf_fma(vf_splat(d.key[i]), update[v], vf_load(d.before + at) * d.decay);
        vf_store(d.after + at, state);
        outputs[chain][v] = vf_fma(state, vf_splat(d.query[i]), outputs[chain][v]);
    }
    EACH_VECTOR vf_store(d.out + v * LANES, TOTAL(outputs));
#undef EACH_KEY_DIM
#undef TOTAL
}
