#include "cpu/prefetch.h"

#include "cpu/features.h"

bool prefetch_to_l2;

#if defined(__x86_64__)
/* Of Intel's CPUs, only Sapphire Rapids and later have both kinds of VNNI. */
__attribute__((constructor)) static void choose_prefetch_level(void) {
    __builtin_cpu_init();
    prefetch_to_l2 = __builtin_cpu_is("intel") && has_avx512_vnni() && has_avx_vnni();
}
#endif
