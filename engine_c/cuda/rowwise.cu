/* The ops that treat each row alone. */
#include "cuda/call.cuh"

namespace {

/* Each warp takes one row and one tile. It decodes the tile as a matmul does, and the quad that
 * holds the token's row of the table writes it out. */
template <int TYPE> __global__ void read_rows(Matrix table, const lb_row *rows, Rows out) {
    const int token = rows[blockIdx.y].token;
    const int side = token / 8 % 2; /* a quad holds two rows of a tile, eight apart */
    if (quad_id() != token % 8) return;
    Tile<TYPE> tile;
    tile.load(table.tile(token / TILE_ROWS, block_id()));
    UNROLL
    for (int q = 0; q < QUARTETS; q++) {
        float x[4] = {};
        if constexpr (IS_FLOAT<TYPE>) {
            UNROLL
            for (int plane = 0; plane < Tile<TYPE>::PLANES; plane++) {
                uint32_t a[2][4];
                tile.halves(q / 2, plane, a);
                UNROLL
                for (int i = 0; i < 4; i++)
                    x[i] += low_half((side ? a[q % 2][i | 1] : a[q % 2][i & 2]) >> i % 2 * 16);
            }
        } else {
            const uint32_t codes = side ? tile.codes(q, 1) : tile.codes(q, 0);
            const float scale = side ? tile.scale(q, 1) : tile.scale(q, 0);
            const float offset = side ? tile.offset(q, 1) : tile.offset(q, 0);
            UNROLL
            for (int i = 0; i < 4; i++) x[i] = scale * (int8_t)(codes >> 8 * i) + offset;
        }
        UNROLL
        for (int i = 0; i < 4; i++) {
            const int column = block_id() * TILE_COLUMNS + 16 * q + 4 * in_quad() + i;
            if (column < out.width) out[(int)blockIdx.y][column] = x[i] * table.scale(token);
        }
    }
}

} // namespace

void embed(Call &c) {
    const Matrix table(*c.op.weights[0]);
    const auto kernel = for_type(c.op.weights[0]->shape.type,
                                 [](auto known) { return &read_rows<decltype(known)::value>; });
    c.launch("read_rows", kernel, {dim3(table.tiles, c.rows), WARP}, table, c.step.plan.rows,
             c.out[0]);
}

void add(Call &c) {
    const Rows x = c.in[0];
    const Rows out = c.out[0];
    c.each_value(out.width, [=] __device__(int row, int i) { out[row][i] += x[row][i]; });
}

void bias(Call &c) {
    const Rows out = c.out[0];
    const float *biases = c.vector(0);
    c.each_value(out.width, [=] __device__(int row, int i) { out[row][i] += biases[i]; });
}

void scale(Call &c) {
    const Rows out = c.out[0];
    const float *factor = c.vector(0);
    c.each_value(out.width, [=] __device__(int row, int i) { out[row][i] *= *factor; });
}

void mul_act(Call &c) {
    const Rows gates = c.in[0];
    const Rows out = c.out[0];
    const int values_per_gate = out.width / gates.width;
    const int activation = c.op.activation;
    c.each_value(out.width, [=] __device__(int row, int i) {
        out[row][i] *= apply_activation(gates[row][i / values_per_gate], activation);
    });
}

void softcap(Call &c) {
    const Rows out = c.out[0];
    const float cap = c.op.scalar;
    c.each_value(out.width,
                 [=] __device__(int row, int i) { out[row][i] = cap * tanhf(out[row][i] / cap); });
}

void read_state(Call &c) {
    const Rows state = c.state();
    const Rows out = c.out[0];
    const step_plan s = c.step.plan;
    c.each_value(out.width, [=] __device__(int row, int i) {
        out[row][i] = state[sequence_of(&s, row)->slot][i];
    });
}

void rope_angles(Call &c) {
    const Rows out = c.out[0];
    const float *frequencies = c.vector(0);
    const float amplitude = c.op.scalar;
    const lb_row *rows = c.step.plan.rows;
    c.each_value(out.width / 2, [=] __device__(int row, int i) {
        /* The angle is in single precision, as it was when the models were trained. */
        const float angle = (float)rows[row].position * frequencies[i];
        out[row][i] = amplitude * cosf(angle);
        out[row][out.width / 2 + i] = amplitude * sinf(angle);
    });
}

void rope(Call &c) {
    const Rows angles = c.in[0];
    const Rows out = c.out[0];
    const int pairs = angles.width / 2;
    const int head_dim = c.op.head_dim;
    const bool interleaved = c.op.flags & LB_INTERLEAVED;
    c.each_value(out.width / head_dim * pairs, [=] __device__(int row, int index) {
        const int i = index % pairs;
        float *x = out[row] + index / pairs * head_dim + (interleaved ? 2 * i : i);
        float *y = x + (interleaved ? 1 : pairs);
        const float a = *x;
        const float b = *y;
        const float cosine = angles[row][i];
        const float sine = angles[row][pairs + i];
        *x = a * cosine - b * sine;
        *y = a * sine + b * cosine;
    });
}

void select_outputs(Call &c) {
    const Rows x = c.in[0];
    const Rows out = c.out[0];
    const int *outputs = c.step.plan.outputs;
    c.each_value(out.width, [=] __device__(int row, int i) { out[row][i] = x[outputs[row]][i]; });
}

void read_input(Call &c) {
    const Rows out = c.out[0];
    const lb_row *rows = c.step.plan.rows;
    const float *const *inputs = c.step.inputs;
    c.each_value(out.width, [=] __device__(int row, int i) {
        const int input = rows[row].input;
        if (input != LB_NONE) out[row][i] = (*inputs)[(size_t)input * out.width + i];
    });
}

/* LB_OUTPUT computes nothing: the core downloads its buffer after the step. */
void leave_in_buffer(Call &) {}
