/* NEON with dot products: Cortex-A55 and A75, Neoverse N1, Apple's M1 and later. */
#include <arm_neon.h>

#define LANES 4
#define BY_LANE
#include "cpu/kernels/vector.h"

/* Of 32 registers, a quantised row takes five: two float sums, two integer sums and its input. A
 * float row takes two, beside eight for four columns of weights. */
enum {
    QUANT_ROWS = 5,
    FLOAT_ROWS = 10,
    BYTE_BIAS = 0,
    UNPACKED_BLOCKS = 4,
    STREAMS = 8,
    BURST_LINES = 5
};

INLINE vf vf_fma(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
INLINE vf vf_max(vf a, vf b) { return vmaxq_f32(a, b); }
INLINE float vf_reduce_max(vf v) { return vmaxvq_f32(v); }
INLINE float vf_reduce_add(vf v) { return vaddvq_f32(v); }
INLINE vi vi_round(vf v) { return vcvtnq_s32_f32(v); }
INLINE vf vf_load_halves(const void *from) { return vcvt_f32_f16((float16x4_t)vld1_u16(from)); }
INLINE vi vi_load_shorts(const void *from) { return (vi)vmovl_u16(vld1_u16(from)); }
INLINE void vf_store_halves(void *to, vf v) { vst1_u16(to, (uint16x4_t)vcvt_f16_f32(v)); }

INLINE vi vi_load_bytes(const void *from) {
    return (vi)vmovl_u16(vget_low_u16(vmovl_u8(vget_low_u8((uint8x16_t)vi_splat_word(from)))));
}

INLINE void vi_store_bytes(void *to, vi v) {
    const int8x8_t bytes = vmovn_s16(vcombine_s16(vmovn_s32(v), vdup_n_s16(0)));
    memcpy(to, &bytes, LANES);
}

INLINE vi vi_lookup(const int8_t table[16], vi indices) {
    return (vi)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)indices);
}

/* A lane's number is part of the instruction, so it must be a literal. */
#define WITH_LANE(lane, f, ...)                                                                    \
    ((lane) == 0   ? f(__VA_ARGS__, 0)                                                             \
     : (lane) == 1 ? f(__VA_ARGS__, 1)                                                             \
     : (lane) == 2 ? f(__VA_ARGS__, 2)                                                             \
                   : f(__VA_ARGS__, 3))

INLINE vf vf_fma_by(vf a, const float *x, int i, vf sum) {
    return WITH_LANE(i % 4, vfmaq_laneq_f32, sum, a, vld1q_f32(x + i / 4 * 4));
}

/* With the intrinsic, GCC copies sums to other registers and back. */
#define SDOT(sum, codes, x, lane)                                                                  \
    ({ __asm__("sdot %0.4s, %1.16b, %2.4b[" #lane "]" : "+w"(sum) : "w"(codes), "w"(x)); })

INLINE vi vi_dot_by(vi sum, vi codes, const int8_t *x, int quad) {
    const int8x16_t quads = vld1q_s8(x + quad / 4 * 16);
    WITH_LANE(quad % 4, SDOT, sum, codes, quads);
    return sum;
}

INLINE vi add_short_product(vi sum, int16x4_t a, const int16_t *x, int i) {
    return WITH_LANE(i % 4, vmlal_lane_s16, sum, a, vld1_s16(x + i / 4 * 4));
}

INLINE vi vi_dot_pair_by(vi sum, vi pairs, const int16_t *x, int i) {
    sum = add_short_product(sum, vmovn_s32(pairs), x, i);
    return add_short_product(sum, vshrn_n_s32(pairs, 16), x, i + 1);
}

#include "cpu/kernels/kernel_set.h"

const kernel_set NEON_KERNELS = KERNEL_SET("neon");
