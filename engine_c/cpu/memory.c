#include "cpu/memory.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "core/common.h"

/* ASan guards the ends of heap blocks, but not those of mappings. */
#ifdef __SANITIZE_ADDRESS__

void *map_memory(size_t bytes) { return new_array(bytes, 1); }

void unmap_memory(void *memory, size_t bytes) {
    (void)bytes;
    free(memory);
}

void decommit_memory(void *memory, size_t bytes) { memset(memory, 0, bytes); }

#else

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

void unmap_memory(void *memory, size_t bytes) { munmap(memory, bytes); }

void decommit_memory(void *memory, size_t bytes) { madvise(memory, bytes, MADV_DONTNEED); }

#endif
