/* Chooses how a kernel set forms the integer sums of a tile. */
#pragma once

#ifdef AVX2_DOTS
#include "cpu/kernels/avx2_dots.h"
#else
#include "cpu/kernels/dots.h"
#endif
