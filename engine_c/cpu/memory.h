/* Large zeroed regions, on huge pages where the system has them. They take memory once touched. */
#pragma once

#include <stddef.h>

void *map_memory(size_t bytes);
void unmap_memory(void *memory, size_t bytes);
void forget_memory(void *memory, size_t bytes);
