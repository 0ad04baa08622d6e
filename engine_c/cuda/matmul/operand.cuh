/* Keeps track of which values are encoded, so that each is encoded once however many ops multiply
 * it. */
#pragma once

#include "cuda/call.cuh"

/* Rows that a matmul takes or makes. */
struct Operand {
    Rows floats;
    int rows;
    Encoding *forms[FORMS] = {}; /* null for a form that nothing multiplies */

    int tiles() const { return ceil_div(floats.width, TILE_COLUMNS); }
    bool lacks(Form form) const { return forms[form] && !forms[form]->is_filled; }

    /* Nobody who holds only blocks of 32 would write the zeros that fill up a last tile. */
    bool takes_blocks() const { return lacks(BYTES) && floats.width % TILE_COLUMNS == 0; }

    /* Returns the room for those of the forms that it lacks, which the caller must then fill. */
    EncodedInput room_to_fill(std::initializer_list<Form> wanted = {BYTES, HALVES}) const;

    /* Launches the kernel that fills all the forms that it lacks. */
    void encode(Call &ctx) const;
};

/* These return the op's in[0] and its out[0]. */
Operand input_of(Call &ctx);
Operand output_of(Call &ctx);
