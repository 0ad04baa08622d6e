#include "cpu/memory.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "core/common.h"

/* ASan guards the ends of heap blocks, but not those of mappings. */
#ifdef __SANITIZE_ADDRESS__

void *map_memory(size_t bytes) { return new_array(bytes, 1); }

void *map_aligned_memory(size_t bytes) { return map_memory(bytes); }

void unmap_memory(void *memory, size_t bytes) {
    (void)bytes;
    free(memory);
}

void decommit_memory(void *memory, size_t bytes) { memset(memory, 0, bytes); }

#else

enum { HUGE_PAGE_BYTES = 2 << 20 };

void *map_memory(size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) {
        fail_with(LB_OUT_OF_MEMORY, "out of memory: could not reserve %.1f GB",
                  (double)bytes / 1e9);
        return NULL;
    }
#ifdef MADV_HUGEPAGE
    madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    return memory;
}

void *map_aligned_memory(size_t bytes) {
    const size_t kept = round_up(bytes, (size_t)sysconf(_SC_PAGESIZE));
    char *mapped = map_memory(kept + HUGE_PAGE_BYTES);
    if (!mapped) return NULL;
    const size_t before = round_up((uintptr_t)mapped, HUGE_PAGE_BYTES) - (uintptr_t)mapped;
    if (before) munmap(mapped, before);
    munmap(mapped + before + kept, HUGE_PAGE_BYTES - before);
    return mapped + before;
}

void unmap_memory(void *memory, size_t bytes) { munmap(memory, bytes); }

void decommit_memory(void *memory, size_t bytes) { madvise(memory, bytes, MADV_DONTNEED); }

#endif
