/* The kernels that encode a matmul's input. A norm or an activation encodes its result as it goes,
 * if the next op will multiply it. */
#include "cuda/call.cuh"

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
__global__ __launch_bounds__(1024) void normalize(Rows in, Rows out, const float *weight,
                                                  float epsilon, EncodedInput encoded) {
    const float *x = in[block_id()];
    float *y = out[block_id()];
    float squares = 0;
    UNROLL_4
    for (int i = thread_id(); i < in.width; i += thread_count())
        squares = fmaf(x[i], x[i], squares);
    squares = block_reduce(squares, Sum(), shared<float>());
    const float scale = 1 / sqrtf(squares / (float)in.width + epsilon);
    for (int tile = warp_id(); tile * TILE_COLUMNS < in.width; tile += thread_count() / WARP)
        encode_tile(encoded, block_id(), tile, in.width, [&](int i) {
            const float value = __ldg(x + i) * scale * __ldg(weight + i);
            y[i] = value;
            return value;
        });
}

bool multiplies(const lb_op &op) {
    return op.kind == LB_MATMUL || op.kind == LB_GLU || op.kind == LB_EXPERTS;
}

/* Returns the room for the encoded input of `consumer`, and notes that it will be filled. */
EncodedInput encodings_for(Call &ctx, const lb_op &consumer) {
    EncodedInput e = {{}, ceil_div(ctx.program.buffers[consumer.in[0]].width, TILE_COLUMNS)};
    const int weights = consumer.kind == LB_EXPERTS ? 2 : LB_OPERANDS;
    for (int i = 0; i < weights && consumer.weights[i]; i++) {
        const Form form = form_for(consumer.weights[i]->shape.type);
        e.forms[form] =
            ctx.claim(ctx.program.encodings[form], (size_t)ctx.rows * e.tiles * record_bytes(form));
    }
    ctx.progress.encoded_for = &consumer;
    return e;
}

} // namespace

EncodedInput encodings_ahead(Call &ctx) {
    const lb_op *next = &ctx.op + 1;
    if (next < ctx.step.plan.end_op && multiplies(*next) && next->in[0] == ctx.op.out[0])
        return encodings_for(ctx, *next);
    return {{}, ceil_div(ctx.out[0].width, TILE_COLUMNS)};
}

void encode_values(Call &ctx, EncodedInput to, int rows, Rows x) {
    encode(ctx, to, rows, x.width, [=] __device__(int row, int i) { return x[row][i]; });
}

EncodedInput encoded_input(Call &ctx) {
    const bool is_ready = ctx.progress.encoded_for == &ctx.op;
    const EncodedInput encoded = encodings_for(ctx, ctx.op);
    if (!is_ready) encode_values(ctx, encoded, ctx.rows, ctx.in[0]);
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
    const int width = ctx.columns(0);
    const int groups = ctx.in[0].width / width;
    const int warps = imin(ceil_div(width, TILE_COLUMNS), WARP);
    ctx.launch("normalize", normalize,
               {(unsigned)ctx.rows * groups, warps * WARP, warps * sizeof(float)},
               Rows{ctx.in[0].data, width}, Rows{ctx.out[0].data, width}, ctx.vector(0),
               ctx.op.scalar, groups == 1 ? encodings_ahead(ctx) : EncodedInput{});
}
