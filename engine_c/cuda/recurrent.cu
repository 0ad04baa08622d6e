/* The ops with a state. The delta rule goes token by token even in a prefill, because a chunked
 * form would round differently. */
#include "cuda/call.cuh"

namespace {

/* A team of lanes holds one column of a head's state in registers, for the whole step. */
constexpr int TEAM = 8, TEAMS = 16, MOST_KEY_DIM = 128, VECTORS = MOST_KEY_DIM / TEAM / 4;

struct DeltaRule {
    Rows qkv, a, b, out;
    Rows states; /* [head][column][padded_keys] */
    const float *slopes, *biases;
    int key_heads, key_size, padded_keys, value_size;
    bool cycle_keys;
    step_plan plan;
    const Walk *walks;
};

/* What all the columns of a head need of a row. */
struct Token {
    float4 query[VECTORS][TEAM], key[VECTORS][TEAM];
    float values[TEAMS];
    float decay, rate;
    Stop stop;
};

/* A lane's part of a column. */
struct Column {
    float4 at[VECTORS];
};

DEVICE int in_team() { return thread_id() % TEAM; }
DEVICE int team_id() { return thread_id() / TEAM; }

DEVICE float dot(const Column &x, const float4 (&y)[VECTORS][TEAM]) {
    float even = 0, odd = 0;
    UNROLL
    for (int i = 0; i < VECTORS; i++) {
        const float4 a = x.at[i], b = y[i][in_team()];
        even = fmaf(a.z, b.z, fmaf(a.x, b.x, even));
        odd = fmaf(a.w, b.w, fmaf(a.y, b.y, odd));
    }
    return across_lanes<TEAM>(even + odd, Sum());
}

DEVICE void normalize(const float *from, int size, float length, float4 (&to)[VECTORS][TEAM]) {
    float x[VECTORS][4], squares = 0;
    UNROLL
    for (int i = 0; i < 4 * VECTORS; i++) {
        const int d = (i / 4 * TEAM + in_team()) * 4 + i % 4;
        x[i / 4][i % 4] = d < size ? from[d] : 0;
        squares = fmaf(x[i / 4][i % 4], x[i / 4][i % 4], squares);
    }
    const float s = length / sqrtf(across_lanes<TEAM>(squares, Sum()) + 1e-6f);
    UNROLL
    for (int i = 0; i < VECTORS; i++)
        to[i][in_team()] = {s * x[i][0], s * x[i][1], s * x[i][2], s * x[i][3]};
}

/* By one team. */
DEVICE void prepare(const DeltaRule &d, Stop stop, int head, int first_column, Token &token) {
    const int heads = d.a.width, keys = d.key_heads * d.key_size;
    const int key_head = d.cycle_keys ? head % d.key_heads : head / (heads / d.key_heads);
    const float *row = d.qkv[stop.row], *query = row + key_head * d.key_size;
    normalize(query, d.key_size, 1 / sqrtf((float)d.key_size), token.query);
    normalize(query + keys, d.key_size, 1, token.key);
    for (int i = in_team(); i < TEAMS; i += TEAM)
        token.values[i] =
            row[2 * keys + head * d.value_size + imin(first_column + i, d.value_size - 1)];
    if (in_team()) return;
    token.decay = expf(d.slopes[head] * softplus(d.a[stop.row][head] + d.biases[head]));
    token.rate = sigmoid(d.b[stop.row][head]);
    token.stop = stop;
}

DEVICE float advance(Column &s, const Token &t) {
    const float change = t.rate * (t.values[team_id()] - t.decay * dot(s, t.key));
    UNROLL
    for (int i = 0; i < VECTORS; i++) {
        const float4 k = t.key[i][in_team()], old = s.at[i];
        s.at[i] = {fmaf(k.x, change, t.decay * old.x), fmaf(k.y, change, t.decay * old.y),
                   fmaf(k.z, change, t.decay * old.z), fmaf(k.w, change, t.decay * old.w)};
    }
    return dot(s, t.query);
}

/* A block for some columns of one head of one sequence. */
__global__ __launch_bounds__(TEAMS *TEAM) void delta_rule(const __grid_constant__ DeltaRule d) {
    const int head = (int)blockIdx.y, column = block_id() * TEAMS + team_id();
    const Walk walk = d.walks[blockIdx.z];
    float4 *stored =
        (float4 *)(d.states[d.plan.sequences[blockIdx.z].slot] +
                   (head * d.value_size + imin(column, d.value_size - 1)) * d.padded_keys);
    const auto owns = [&](int i) {
        return column < d.value_size && 4 * (i * TEAM + in_team()) < d.padded_keys;
    };
    Column trunk = {}, state = {};
    UNROLL
    for (int i = 0; i < VECTORS; i++)
        if (owns(i)) trunk.at[i] = stored[i * TEAM + in_team()];

    Token *tokens = shared<Token>();
    for (int first = 0; first < walk.length; first += TEAMS) {
        const int count = imin(TEAMS, walk.length - first);
        if (warp_id() * (WARP / TEAM) < count)
            prepare(d, walk.stops[first + imin(team_id(), count - 1)], head, block_id() * TEAMS,
                    tokens[team_id()]);
        __syncthreads();
        for (const Token *token = tokens; token < tokens + count; token++) {
            const Stop stop = token->stop;
            if (stop.from_trunk) state = stop.from_nothing ? Column{} : trunk;
            const float y = advance(state, *token);
            if (stop.is_plain) trunk = state;
            if (owns(0) && !in_team()) d.out[stop.row][head * d.value_size + column] = y;
        }
        __syncthreads();
    }
    UNROLL
    for (int i = 0; i < VECTORS; i++)
        if (owns(i) && walk.plain_end) stored[i * TEAM + in_team()] = trunk.at[i];
}

int padded_keys(const lb_op &op) { return ceil_div(op.head_dim, 4) * 4; }

} // namespace

size_t delta_state_floats(const lb_program_spec &spec, const lb_op &op) {
    return (size_t)spec.buffers[op.out[0]].width * padded_keys(op);
}

void delta(Call &c) {
    require_at_most(c.op.head_dim, MOST_KEY_DIM, "the delta rule's key size");
    const int heads = c.in[1].width, value_size = c.out[0].width / heads;
    const int key_heads = (c.in[0].width - c.out[0].width) / 2 / c.op.head_dim;
    c.launch("delta_rule", delta_rule,
             {dim3(ceil_div(value_size, TEAMS), heads, c.step.sequence_count), TEAMS * TEAM,
              sizeof(Token[TEAMS])},
             DeltaRule{c.in[0], c.in[1], c.in[2], c.out[0], c.state(), c.vector(0), c.vector(1),
                       key_heads, c.op.head_dim, padded_keys(c.op), value_size,
                       (c.op.flags & LB_TILED_KEY_HEADS) != 0, c.step.plan, c.step.walks});
}

/* The state is a ring of the last inputs. All rows read it before any writes it. */
void conv(Call &c) {
    const Rows x = c.in[0], out = c.out[0], rings = c.state();
    const int kept = c.columns(0) / x.width - 1, f = c.op.activation;
    const float *taps = c.vector(0);
    const step_plan s = c.step.plan;
    const Walk *walks = c.step.walks;
    c.each_value(x.width, [=] __device__(int row, int i) {
        const float *ring = rings[sequence_of(&s, row)->slot] + i;
        const int position = s.rows[row].position;
        float sum = 0;
        for (int age = 0, source = row; age <= imin(kept, position); age++) {
            const float value =
                source == LB_NONE ? ring[(position - age) % kept * x.width] : x[source][i];
            sum = fmaf(taps[(kept - age) * x.width + i], value, sum);
            if (source != LB_NONE) source = s.rows[source].parent;
        }
        out[row][i] = activated(sum, f);
    });
    c.each_value(x.width, [=] __device__(int row, int i) {
        const lb_row &own = s.rows[row];
        if (!(own.flags & LB_ROW_DRAFT) && own.position + kept >= walks[own.sequence].plain_end)
            rings[sequence_of(&s, row)->slot][own.position % kept * x.width + i] = x[row][i];
    });
}
