/* How matrices lie in memory. A panel is `panel` rows interleaved, so that a vector lane follows
 * one row and sums it in the same order however many tokens are multiplied at once.
 *
 * A panel holds its rows' headers, if any, and then its blocks in order. A block is GGUF's,
 * transposed: each narrow field for all the rows, then each 32-bit word for all the rows. It takes
 * no more room than in the file. Bits that GGUF keeps apart from their weight are moved nearer, by
 * block_words.h. */
#pragma once

#include "core/backend.h"
#include "core/formats.h"

enum { MAX_PANEL = 32 };

static inline size_t panel_bytes(const lb_shape *shape, int panel) {
    return (size_t)panel * row_bytes(shape->type, shape->columns);
}

/* Repacks rows from GGUF's layout into the matrix's panels. */
void pack_rows(lb_tensor *matrix, int panel, int first_row, int rows, const void *data);

/* Decodes one row to floats. */
void read_row(const lb_tensor *matrix, int panel, int row, float *out);
