/* Maps large zeroed regions, on huge pages where the system has them. A region takes memory only as
 * it is touched. */
#pragma once

#include <stddef.h>

void *map_memory(size_t bytes);

/* The same, from the start of a huge page. A region that fills from its start then wastes part of
 * one huge page, as the memory plan expects, and not of two. */
void *map_aligned_memory(size_t bytes);

void unmap_memory(void *memory, size_t bytes);

/* Frees a region's memory but keeps its addresses, which then read as zeros. */
void decommit_memory(void *memory, size_t bytes);
