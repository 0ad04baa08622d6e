/* The kernels that encode a matmul's input. A norm or an activation encodes its result as it goes,
 * if the next op will multiply it. */
#include "cuda/call.cuh"
#include "cuda/norm.cuh"

namespace {

constexpr int ENCODE_WARPS = 4; /* in a block */

/* Each warp encodes one tile of one row. */
template <class F> __global__ void encode_rows(EncodedInput to, int rows, int width, F value) {
    const int index = block_id() * ENCODE_WARPS + warp_id();
    const int row = index / to.tiles;
    if (row < rows)
        encode_tile(to, row, index % to.tiles, width,
                    [&](int column) { return value(row, column); });
}

template <class F> void encode(Call &ctx, EncodedInput to, int rows, int width, F value) {
    const unsigned blocks = ceil_div(rows * to.tiles, ENCODE_WARPS);
    ctx.launch("encode_rows", encode_rows<F>, {blocks, ENCODE_WARPS * WARP}, to, rows, width,
               value);
}

/* Each block normalises one group of one row. */
__global__ __launch_bounds__(1024) void normalize(Norm norm, Rows in, Rows out,
                                                  EncodedInput encoded) {
    const float *x = in[block_id()];
    float *y = out[block_id()];
    const float scale = norm.scale_in_block([&](int i) { return __ldg(x + i); }, shared<float>());
    for (int tile = warp_id(); tile < norm.tiles(); tile += warp_count())
        encode_tile(encoded, block_id(), tile, norm.width,
                    [&](int i) { return y[i] = norm.normalized(__ldg(x + i), scale, i); });
}

bool multiplies(const lb_op &op, int buffer, Form form) {
    for (int i = 0; op.in[0] == buffer && i < matrices_of_input(&op); i++)
        if (form_for(op.weights[i]->shape.type) == form) return true;
    return false;
}

/* Says whether an op after the producer multiplies its value in this form. */
bool is_multiplied(const step_plan &plan, Value value, Form form) {
    for (const lb_op *op = value.producer + 1; op < plan.end_op; op++) {
        if (multiplies(*op, value.buffer, form)) return true;
        if (writes(*op, value.buffer)) break;
    }
    return false;
}

int place_of(const Call &ctx, Value value, Form form) {
    const Value *held = ctx.progress.encoded[form].values;
    return (int)(std::find(held, held + CUDA_ENCODINGS, value) - held);
}

bool is_encoded(const Call &ctx, Value value, Form form) {
    return place_of(ctx, value, form) < CUDA_ENCODINGS;
}

/* Returns the value's encoding. If it has none, it takes the place of the one not used last. */
uint8_t *encoding_of(Call &ctx, Value value, Form form) {
    EncodedValues &encoded = ctx.progress.encoded[form];
    encoded.last_used = is_encoded(ctx, value, form) ? place_of(ctx, value, form)
                                                     : (encoded.last_used + 1) % CUDA_ENCODINGS;
    encoded.values[encoded.last_used] = value;
    const Scratch &room = ctx.program.encodings[form];
    return room.memory + room.bytes / CUDA_ENCODINGS * encoded.last_used;
}

EncodedInput encodings_ahead(Call &ctx, std::initializer_list<Form> forms) {
    const Value value = {&ctx.op, ctx.op.out[0]};
    EncodedInput encoded = {{}, ceil_div(ctx.out[0].width, TILE_COLUMNS)};
    for (const Form form : forms)
        if (ctx.may_fuse() && is_multiplied(ctx.step.plan, value, form))
            encoded.forms[form] = encoding_of(ctx, value, form);
    return encoded;
}

} // namespace

EncodedInput encodings_ahead(Call &ctx) { return encodings_ahead(ctx, {BYTES, HALVES}); }

/* Nobody would write the zeros that fill up a last tile. */
EncodedInput block_encodings_ahead(Call &ctx) {
    if (ctx.out[0].width % TILE_COLUMNS) return {};
    return encodings_ahead(ctx, {BYTES});
}

void encode_values(Call &ctx, EncodedInput to, int rows, Rows x) {
    encode(ctx, to, rows, x.width, [=] __device__(int row, int i) { return x[row][i]; });
}

EncodedInput encoded_input(Call &ctx) {
    const Value value = {producer_of(ctx.step.plan, ctx.op, ctx.op.in[0]), ctx.op.in[0]};
    EncodedInput encoded = {{}, ceil_div(ctx.in[0].width, TILE_COLUMNS)};
    EncodedInput missing = encoded;
    for (const Form form : {BYTES, HALVES}) {
        if (!multiplies(ctx.op, value.buffer, form)) continue;
        const bool is_missing = !is_encoded(ctx, value, form);
        encoded.forms[form] = encoding_of(ctx, value, form);
        if (is_missing) missing.forms[form] = encoded.forms[form];
    }
    if (missing.forms[BYTES] || missing.forms[HALVES])
        encode_values(ctx, missing, ctx.rows, ctx.in[0]);
    return encoded;
}

void activate(Call &ctx, int rows, Rows gate, Rows up, Rows out, EncodedInput encoded) {
    const int f = ctx.op.activation;
    encode(ctx, encoded, rows, gate.width, [=] __device__(int row, int i) {
        const float y = apply_activation(__ldg(gate[row] + i), f) * __ldg(up[row] + i);
        if (out.data) out[row][i] = y;
        return y;
    });
}

void rms_norm(Call &ctx) {
    const Norm norm = norm_of(ctx.op);
    const int groups = ctx.in[0].width / norm.width;
    const int warps = imin(norm.tiles(), WARP);
    ctx.launch("normalize", normalize,
               {(unsigned)ctx.rows * groups, warps * WARP, norm.tiles() * sizeof(float)}, norm,
               Rows{ctx.in[0].data, norm.width}, Rows{ctx.out[0].data, norm.width},
               groups == 1 ? encodings_ahead(ctx) : EncodedInput{});
}
