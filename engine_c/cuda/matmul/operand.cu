#include "cuda/matmul/operand.cuh"

namespace {

constexpr int ENCODE_WARPS = 4; /* in a block */

/* Each warp encodes one tile of one row. */
__global__ void encode_rows(EncodedInput to, int rows, Rows x) {
    const int index = block_id() * ENCODE_WARPS + warp_id();
    const int row = index / to.tiles;
    if (row < rows)
        encode_tile(to, row, index % to.tiles, x.width, [&](int i) { return x[row][i]; });
}

/* Says whether an op from `first` on multiplies what the buffer then holds, in this form. */
bool is_multiplied(const step_plan &plan, const lb_op *first, int buffer, Form form) {
    for (const lb_op *op = first; op < plan.end_op; op++) {
        for (int i = 0; op->in[0] == buffer && i < matrices_of_input(op); i++)
            if (form_for(op->weights[i]->shape.type) == form) return true;
        if (writes(*op, buffer)) break;
    }
    return false;
}

/* Returns the value's encoding. A new one takes the place of one that was not used last. */
Encoding *encoding_of(Call &ctx, Value value, Form form) {
    EncodedValues &encoded = ctx.progress.encoded[form];
    const auto is_own = [&](const Encoding &held) { return held.value == value; };
    int index = (int)(std::find_if(encoded.held, std::end(encoded.held), is_own) - encoded.held);
    if (index == CUDA_ENCODINGS) {
        index = (encoded.last_used + 1) % CUDA_ENCODINGS;
        const Scratch &room = ctx.program.encodings[form];
        encoded.held[index] = {room.memory + room.bytes / CUDA_ENCODINGS * index, false, value};
    }
    encoded.last_used = index;
    return &encoded.held[index];
}

Operand operand_for(Call &ctx, Value value, const lb_op *first_reader) {
    Operand operand = {ctx.program.buffers[value.buffer], ctx.rows};
    for (const Form form : {BYTES, HALVES})
        if (is_multiplied(ctx.step.plan, first_reader, value.buffer, form))
            operand.forms[form] = encoding_of(ctx, value, form);
    return operand;
}

} // namespace

EncodedInput Operand::room_to_fill(std::initializer_list<Form> wanted) const {
    EncodedInput room = {{}, tiles()};
    for (const Form form : wanted) {
        if (!lacks(form)) continue;
        room.forms[form] = forms[form]->data;
        forms[form]->is_filled = true;
    }
    return room;
}

void Operand::encode(Call &ctx) const {
    const unsigned blocks = ceil_div(rows * tiles(), ENCODE_WARPS);
    ctx.launch("encode_rows", encode_rows, {blocks, ENCODE_WARPS * WARP}, room_to_fill(), rows,
               floats);
}

Operand input_of(Call &ctx) {
    const int buffer = ctx.op.in[0];
    return operand_for(ctx, {producer_of(ctx.step.plan, ctx.op, buffer), buffer}, &ctx.op);
}

Operand output_of(Call &ctx) {
    if (!ctx.may_fuse()) return {ctx.out[0], ctx.rows};
    return operand_for(ctx, {&ctx.op, ctx.op.out[0]}, &ctx.op + 1);
}

EncodedInput encodings_ahead(Call &ctx) { return output_of(ctx).room_to_fill(); }

EncodedInput block_encodings_ahead(Call &ctx) {
    const Operand output = output_of(ctx);
    return output.takes_blocks() ? output.room_to_fill({BYTES}) : EncodedInput{};
}
