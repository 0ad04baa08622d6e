#include "cpu/prefetch.h"

#include "cpu/features.h"

bool prefers_second_cache;

#if defined(__x86_64__)
/* Of Intel's CPUs, only Sapphire Rapids and later have both kinds of VNNI. */
__attribute__((constructor)) static void choose_cache(void) {
    __builtin_cpu_init();
    prefers_second_cache = __builtin_cpu_is("intel") && has_avx512_vnni() && has_avx_vnni();
}
#endif
