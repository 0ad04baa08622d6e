/* NEON on x86-64: SIMDe, and the few operations that Debian's version lacks or does not fuse. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/arm/neon.h>

#undef vcvtnq_s32_f32
#undef vcvt_f32_f16
#undef vcvt_f16_f32
#undef vfmaq_laneq_f32
#define float16x4_t uint16x4_t
#define vcvtnq_s32_f32(v) _mm_cvtps_epi32(v)
#define vcvt_f32_f16(halves) _mm_cvtph_ps(_mm_cvtsi64_si128((long long)(halves)))
#define vcvt_f16_f32(v) _mm_cvtsi128_si64(_mm_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT))
#define vfmaq_laneq_f32(sum, a, b, lane) _mm_fmadd_ps(a, _mm_set1_ps((b)[lane]), sum)
