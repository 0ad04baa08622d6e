/* Maps large zeroed regions, on huge pages where the system has them. A region takes memory only as
 * it is touched. */
#pragma once

#include <stddef.h>

void *map_memory(size_t bytes);
void unmap_memory(void *memory, size_t bytes);

/* Frees a region's memory but keeps its addresses, which then read as zeros. */
void decommit_memory(void *memory, size_t bytes);
