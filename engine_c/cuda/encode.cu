/* The kernels that feed products. A norm or an activation encodes its result as it goes, if the
 * next op will multiply it. */
#include "cuda/call.cuh"

namespace {

constexpr int ENCODERS = 4; /* warps in a block */

/* A warp for each row and tile. */
template <class F> __global__ void encode_rows(Encoded to, int rows, int width, F value) {
    const int index = block_id() * ENCODERS + warp_id(), row = index / to.tiles;
    if (row < rows)
        encode_tile(to, row, index % to.tiles, width,
                    [&](int column) { return value(row, column); });
}

template <class F> void encode(Call &c, Encoded to, int rows, int width, F value) {
    const unsigned blocks = ceil_div(rows * to.tiles, ENCODERS);
    c.launch("encode_rows", encode_rows<F>, {blocks, ENCODERS * WARP}, to, rows, width, value);
}

/* A block for each group of each row. */
__global__ __launch_bounds__(1024) void normalize(Rows in, Rows out, const float *gains,
                                                  float epsilon, Encoded encoded) {
    const float *x = in[block_id()];
    float *y = out[block_id()], squares = 0;
    UNROLL_4
    for (int i = thread_id(); i < in.width; i += thread_count())
        squares = fmaf(x[i], x[i], squares);
    squares = across_block(squares, Sum(), shared<float>());
    const float scale = 1 / sqrtf(squares / (float)in.width + epsilon);
    for (int tile = warp_id(); tile * TILE_COLUMNS < in.width; tile += thread_count() / WARP)
        encode_tile(encoded, block_id(), tile, in.width,
                    [&](int i) { return y[i] = __ldg(x + i) * scale * __ldg(gains + i); });
}

bool multiplies(const lb_op &op) {
    return op.kind == LB_MATMUL || op.kind == LB_GLU || op.kind == LB_EXPERTS;
}

/* Notes that the encodings will hold the input of `consumer`. */
Encoded encodings_for(Call &c, const lb_op &consumer) {
    Encoded e = {{}, ceil_div(c.program.buffers[consumer.in[0]].width, TILE_COLUMNS)};
    const int weights = consumer.kind == LB_EXPERTS ? 2 : LB_OPERANDS;
    for (int i = 0; i < weights && consumer.weights[i]; i++) {
        const Form form = form_for(consumer.weights[i]->shape.type);
        e.forms[form] =
            c.claim(c.program.encodings[form], (size_t)c.rows * e.tiles * record_bytes(form));
    }
    c.progress.encoded_for = &consumer;
    return e;
}

} // namespace

Encoded encodings_ahead(Call &c) {
    const lb_op *next = &c.op + 1;
    if (next < c.step.plan.end_op && multiplies(*next) && next->in[0] == c.op.out[0])
        return encodings_for(c, *next);
    return {{}, ceil_div(c.out[0].width, TILE_COLUMNS)};
}

Encoded encoded_input(Call &c) {
    const bool is_ready = c.progress.encoded_for == &c.op;
    const Encoded encoded = encodings_for(c, c.op);
    const Rows x = c.in[0];
    if (!is_ready)
        encode(c, encoded, c.rows, x.width, [=] __device__(int row, int i) { return x[row][i]; });
    return encoded;
}

void activate(Call &c, int rows, Rows gates, Rows values, Rows out, Encoded encoded) {
    const int f = c.op.activation;
    encode(c, encoded, rows, gates.width, [=] __device__(int row, int i) {
        const float y = activated(__ldg(gates[row] + i), f) * __ldg(values[row] + i);
        if (out.data) out[row][i] = y;
        return y;
    });
}

void rms_norm(Call &c) {
    const int width = c.columns(0), groups = c.in[0].width / width;
    const int warps = imin(ceil_div(width, TILE_COLUMNS), WARP);
    c.launch("normalize", normalize,
             {(unsigned)c.rows * groups, warps * WARP, warps * sizeof(float)},
             Rows{c.in[0].data, width}, Rows{c.out[0].data, width}, c.vector(0), c.op.scalar,
             groups == 1 ? encodings_ahead(c) : Encoded{});
}
