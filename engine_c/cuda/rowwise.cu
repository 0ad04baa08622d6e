/* The ops that compute each row by itself. */
#include "cuda/attention/rope.cuh"

namespace {

/* Tokens that lie a number of ints apart. */
struct Tokens {
    const int *first;
    int stride;
};

/* Each warp takes one row and one tile. It decodes the tile as a matmul does, and the quad that
 * holds the token's row of the table writes it out. */
template <int TYPE> __global__ void read_rows(Matrix table, Tokens tokens, Rows out) {
    const int token = tokens.first[blockIdx.y * tokens.stride];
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
            const float *scales = tile.span_scales[q * Tile<TYPE>::SPANS / QUARTETS];
            UNROLL
            for (int i = 0; i < 4; i++) x[i] *= side ? scales[1] : scales[0];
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

void look_up(Call &c, int weight, Tokens tokens, int count, Rows out) {
    const Matrix table(*c.op.weights[weight]);
    const auto kernel = for_type(c.op.weights[weight]->shape.type,
                                 [](auto known) { return &read_rows<decltype(known)::value>; });
    c.launch("read_rows", kernel, {dim3(table.tiles, count), WARP}, table, tokens, out);
}

} // namespace

void embed(Call &c) {
    static_assert(offsetof(lb_row, token) == 0);
    look_up(c, 0, {(const int *)c.step.plan.rows, sizeof(lb_row) / sizeof(int)}, c.rows, c.out[0]);
}

void add(Call &c) {
    const Rows x = c.in[0];
    const Rows out = c.out[0];
    c.each_value(out.width, [=] __device__(int row, int i) { out[row][i] += x[row][i]; });
}

void bias(Call &c) {
    const Rows out = c.out[0];
    const float *biases = c.vector(0);
    const int activation = c.op.activation;
    c.each_value(out.width, [=] __device__(int row, int i) {
        out[row][i] = apply_activation(out[row][i] + biases[i], activation);
    });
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

void clamp(Call &c) {
    const Rows x = c.in[0];
    const Rows out = c.out[0];
    const float *bounds = c.vector(0);
    c.each_value(out.width,
                 [=] __device__(int row, int i) { out[row][i] = clamped(x[row][i], bounds); });
}

void position_scale(Call &c) {
    const Rows out = c.out[0];
    const lb_row *rows = c.step.plan.rows;
    const int period = c.op.period;
    const float beta = c.op.scalar;
    c.each_value(out.width, [=] __device__(int row, int i) {
        out[row][i] *= position_factor(rows[row].position, period, beta);
    });
}

void pair_scores(Call &c) {
    const Rows candidates = c.in[0];
    const Rows gates = c.in[1];
    const Rows out = c.out[0];
    const step_plan s = c.step.plan;
    const int k = candidates.width / 2;
    const int count = c.rows * k;
    const int vocabulary = c.op.weights[0]->shape.rows;
    require_at_most(count, MAX_GRID_ROWS, "the candidates in a step");
    int *earlier_tokens = c.take<int>(count);
    int *own_tokens = c.take<int>(count);
    c.each_value(k, [=] __device__(int row, int i) {
        earlier_tokens[row * k + i] =
            predecessor_at(&s, row, candidates.data, candidates.width, i, vocabulary);
        own_tokens[row * k + i] = expert_at(candidates[row], i, vocabulary);
        out[row][i] = candidates[row][i];
    });

    const Rows predecessors = c.take_rows(count, gates.width);
    const Rows successors = c.take_rows(count, gates.width);
    look_up(c, 0, {earlier_tokens, 1}, count, predecessors);
    look_up(c, 1, {own_tokens, 1}, count, successors);
    c.each_value(k * k, [=] __device__(int row, int pair) {
        const float *predecessor = predecessors[row * k + pair / k];
        const float *successor = successors[row * k + pair % k];
        float sum = 0;
        UNROLL_4
        for (int d = 0; d < gates.width; d++) sum += predecessor[d] * gates[row][d] * successor[d];
        out[row][k + pair] = candidates[row][k + pair % k] + sum;
    });
}

void slice(Call &c) {
    const Rows x = c.in[0];
    const Rows out = c.out[0];
    const int head_dim = c.op.head_dim;
    const int offset = c.op.offset;
    const int width = out.width / (x.width / head_dim);
    c.each_value(out.width, [=] __device__(int row, int i) {
        out[row][i] = x[row][i / width * head_dim + offset + i % width];
    });
}

void concat(Call &c) {
    const Rows first = c.in[0];
    const Rows second = c.in[1];
    const Rows out = c.out[0];
    const int head_dim = c.op.head_dim;
    const int first_dim = first.width / (out.width / head_dim);
    c.each_value(out.width, [=] __device__(int row, int i) {
        const int head = i / head_dim;
        const int d = i % head_dim;
        if (d < first_dim) out[row][i] = first[row][head * first_dim + d];
        else out[row][i] = second[row][head * (head_dim - first_dim) + d - first_dim];
    });
}

void dynamic_conv(Call &c) {
    const Rows x = c.in[0];
    const Rows own = c.in[1];
    const Rows out = c.out[0];
    const float *base = c.vector(0);
    const lb_row *rows = c.step.plan.rows;
    const int taps = c.columns(0) / x.width;
    const int groups = own.width / taps;
    c.each_value(out.width, [=] __device__(int row, int i) {
        const int group = i / (x.width / groups);
        float sum = 0;
        int source = row;
        for (int age = 0; age < taps && source != LB_NONE; age++) {
            sum += (base[age * x.width + i] + own[row][age * groups + group]) * x[source][i];
            source = rows[source].parent;
        }
        out[row][i] = sum;
    });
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
    const int offset = c.op.offset;
    const float *axes = c.op.weights[1] ? c.vector(1) : nullptr;
    const step_plan s = c.step.plan;
    c.each_value(out.width / 2, [=] __device__(int row, int i) {
        /* The angle is in single precision, as it was when the models were trained. */
        const float angle = (float)(rotary_position(&s, row, axes, i) + offset) * frequencies[i];
        out[row][i] = amplitude * cosf(angle);
        out[row][out.width / 2 + i] = amplitude * sinf(angle);
    });
}

void rope(Call &c) {
    const Rope rope = rope_of(c);
    const Rows out = c.out[0];
    const int pairs = rope.pairs();
    const int head_dim = c.op.head_dim;
    c.each_value(out.width / head_dim * pairs, [=] __device__(int row, int index) {
        const int pair = index % pairs;
        float *x = out[row] + index / pairs * head_dim + rope.first_of(pair);
        const float2 turned = rope.turned(row, pair, x[0], x[rope.distance()]);
        x[0] = turned.x;
        x[rope.distance()] = turned.y;
    });
}

void select_outputs(Call &c) {
    const Rows x = c.in[0];
    const Rows out = {c.out[0][c.step.plan.first_output], c.out[0].width};
    const int *outputs = c.step.plan.outputs;
    c.each_value(out.width, [=] __device__(int row, int i) { out[row][i] = x[outputs[row]][i]; });
}

void read_input(Call &c) {
    const Rows out = c.out[0];
    const lb_row *rows = c.step.plan.rows;
    const float *const *inputs = c.step.inputs;
    const size_t stride = c.step.plan.input_width;
    const int offset = c.op.offset;
    const bool accumulates = c.op.flags & LB_ACCUMULATE;
    c.each_value(out.width, [=] __device__(int row, int i) {
        const int input = rows[row].input;
        if (input == LB_NONE) return;
        const float x = (*inputs)[input * stride + offset + i];
        out[row][i] = accumulates ? out[row][i] + x : x;
    });
}

/* LB_OUTPUT computes nothing: the core downloads its buffer after the step. */
void leave_in_buffer(Call &) {}
