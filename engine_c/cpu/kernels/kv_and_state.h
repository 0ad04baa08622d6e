/* Kernels on what a sequence remembers: quantised caches, and the delta rule's state. */
#pragma once

INLINE vf kv_levels(int type, const uint32_t *tile, int line) {
    const int bits = KV_BITS[type], low = bits & ~1;
    vi code =
        vi_shift_right(vi_load(tile + line * low / 32 * PANEL), line * low % 32) & ((1 << low) - 1);
    if (type != LB_KV_TQ3_0) return vf_from_ints(code - (1 << (bits - 1)));
    code |= vi_shift_left(vi_shift_right(vi_load(tile + low * PANEL), line) & 1, low);
    const vf centred = vf_from_ints(code) - 3.5f;
    return TQ3_LEVEL(centred);
}

INLINE void expand(int type, const expansion *e) {
    float by_line[LB_PAGE_TOKENS], *out = e->out;
    for (int i = e->first / LANES * LANES; e->scales_by_line && i < e->first + e->count; i += LANES)
        vf_store(by_line + i, vf_load_halves(e->scales + i));
    for (int line = e->first, end = line + e->count; line < end;) {
        const int block = line / BLOCK;
        const uint32_t *tile = e->codes + block * KV_BITS[type] * PANEL;
        vf by_lane[VECTORS] = {0};
        if (!e->scales_by_line)
            EACH_VECTOR by_lane[v] = vf_load_halves(e->scales + block * LB_PAGE_TOKENS + v * LANES);
        for (const int stop = imin(end, (block + 1) * BLOCK); line < stop; line++, out += PANEL)
            EACH_VECTOR {
                const vf scale = e->scales_by_line ? vf_splat(by_line[line]) : by_lane[v];
                vf_store(out + v * LANES,
                         scale * kv_levels(type, tile + v * LANES, line & (BLOCK - 1)));
            }
    }
}

static void expand_q8_0(const expansion *e) { expand(LB_KV_Q8_0, e); }
static void expand_q4_0(const expansion *e) { expand(LB_KV_Q4_0, e); }
static void expand_tq3_0(const expansion *e) { expand(LB_KV_TQ3_0, e); }

static void delta(const delta_step *step) {
    enum { CHAINS = 4 }; /* of sums, to hide the latency of each */
    const delta_step d = *step;
    vf recalled[CHAINS][VECTORS] = {0}, outputs[CHAINS][VECTORS] = {0}, change[VECTORS];
#define EACH_LINE                                                                                  \
    for (int first = 0; first < d.size; first += CHAINS)                                           \
        UNROLLED (int chain = 0; chain < CHAINS; chain++)                                          \
            if (first + chain < d.size)
#define TOTAL(sums) ((sums[0][v] + sums[1][v]) + (sums[2][v] + sums[3][v]))
    EACH_LINE EACH_VECTOR {
        const int i = first + chain;
        recalled[chain][v] = vf_fma(vf_load(d.before + i * PANEL + v * LANES), vf_splat(d.key[i]),
                                    recalled[chain][v]);
    }
    EACH_VECTOR change[v] = (vf_load(d.value + v * LANES) - TOTAL(recalled) * d.decay) * d.rate;
    EACH_LINE EACH_VECTOR {
        const int i = first + chain, at = i * PANEL + v * LANES;
        const vf state = vf_fma(vf_splat(d.key[i]), change[v], vf_load(d.before + at) * d.decay);
        vf_store(d.after + at, state);
        outputs[chain][v] = vf_fma(state, vf_splat(d.query[i]), outputs[chain][v]);
    }
    EACH_VECTOR vf_store(d.out + v * LANES, TOTAL(outputs));
#undef EACH_LINE
#undef TOTAL
}
