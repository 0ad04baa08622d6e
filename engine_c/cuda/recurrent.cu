/* The ops with a recurrent state. The gated delta rule goes token by token even in a prefill,
 * because a chunked form would round differently. */
#include "cuda/call.cuh"

namespace {

/* A team of lanes holds one column of a head's state in registers, for the whole step. */
constexpr int TEAM = 8;   /* lanes */
constexpr int TEAMS = 16; /* in a block */
constexpr int MAX_KEY_DIM = 128;
constexpr int VECTORS = MAX_KEY_DIM / TEAM / 4; /* float4s in a lane */

constexpr float L2_NORM_EPSILON = 1e-6f;

struct DeltaRule {
    Rows qkv, a, b, out;
    Rows states; /* [head][column][padded_keys] */
    const float *slopes, *biases;
    int key_heads, key_dim, padded_keys, value_dim;
    bool tiled_key_heads;
    step_plan plan;
    const Scan *scans;
};

/* What all the columns of a head need of a row. */
struct Token {
    float4 query[VECTORS][TEAM], key[VECTORS][TEAM];
    float values[TEAMS];
    float decay, beta;
    ScanRow scan_row;
};

/* A lane's part of a column. */
struct Column {
    float4 at[VECTORS];
};

DEVICE int in_team() { return thread_id() % TEAM; }
DEVICE int team_id() { return thread_id() / TEAM; }

DEVICE float dot(const Column &x, const float4 (&y)[VECTORS][TEAM]) {
    float even = 0;
    float odd = 0;
    UNROLL
    for (int i = 0; i < VECTORS; i++) {
        const float4 a = x.at[i];
        const float4 b = y[i][in_team()];
        even = fmaf(a.z, b.z, fmaf(a.x, b.x, even));
        odd = fmaf(a.w, b.w, fmaf(a.y, b.y, odd));
    }
    return warp_reduce<TEAM>(even + odd, Sum());
}

/* Scales a vector to the given length. */
DEVICE void normalize(const float *from, int size, float length, float4 (&to)[VECTORS][TEAM]) {
    float x[VECTORS][4];
    float squares = 0;
    UNROLL
    for (int i = 0; i < 4 * VECTORS; i++) {
        const int d = (i / 4 * TEAM + in_team()) * 4 + i % 4;
        x[i / 4][i % 4] = d < size ? from[d] : 0;
        squares = fmaf(x[i / 4][i % 4], x[i / 4][i % 4], squares);
    }
    const float s = length / sqrtf(warp_reduce<TEAM>(squares, Sum()) + L2_NORM_EPSILON);
    UNROLL
    for (int i = 0; i < VECTORS; i++)
        to[i][in_team()] = {s * x[i][0], s * x[i][1], s * x[i][2], s * x[i][3]};
}

/* One team prepares one token. */
DEVICE void prepare(const DeltaRule &d, ScanRow scan_row, int head, int first_column,
                    Token &token) {
    const int heads = d.a.width;
    const int keys = d.key_heads * d.key_dim;
    const int key_head = d.tiled_key_heads ? head % d.key_heads : head / (heads / d.key_heads);
    const float *row = d.qkv[scan_row.row];
    const float *query = row + key_head * d.key_dim;
    normalize(query, d.key_dim, 1 / sqrtf((float)d.key_dim), token.query);
    normalize(query + keys, d.key_dim, 1, token.key);
    for (int i = in_team(); i < TEAMS; i += TEAM)
        token.values[i] =
            row[2 * keys + head * d.value_dim + imin(first_column + i, d.value_dim - 1)];
    if (in_team()) return;
    token.decay = expf(d.slopes[head] * softplus(d.a[scan_row.row][head] + d.biases[head]));
    token.beta = sigmoid(d.b[scan_row.row][head]);
    token.scan_row = scan_row;
}

/* Advances a column of the state by one token, and returns its output. */
DEVICE float advance(Column &s, const Token &t) {
    const float update = t.beta * (t.values[team_id()] - t.decay * dot(s, t.key));
    UNROLL
    for (int i = 0; i < VECTORS; i++) {
        const float4 k = t.key[i][in_team()];
        const float4 old = s.at[i];
        s.at[i] = {fmaf(k.x, update, t.decay * old.x), fmaf(k.y, update, t.decay * old.y),
                   fmaf(k.z, update, t.decay * old.z), fmaf(k.w, update, t.decay * old.w)};
    }
    return dot(s, t.query);
}

/* Each block takes TEAMS columns of one head of one sequence. */
__global__ __launch_bounds__(TEAMS *TEAM) void delta_rule(const __grid_constant__ DeltaRule d) {
    const int head = (int)blockIdx.y;
    const int column = block_id() * TEAMS + team_id();
    const Scan scan = d.scans[blockIdx.z];
    float4 *stored =
        (float4 *)(d.states[d.plan.sequences[blockIdx.z].slot] +
                   (head * d.value_dim + imin(column, d.value_dim - 1)) * d.padded_keys);
    const auto owns = [&](int i) {
        return column < d.value_dim && 4 * (i * TEAM + in_team()) < d.padded_keys;
    };
    Column committed = {}; /* the state after the last row that is no draft */
    Column state = {};
    UNROLL
    for (int i = 0; i < VECTORS; i++)
        if (owns(i)) committed.at[i] = stored[i * TEAM + in_team()];

    Token *tokens = shared<Token>();
    for (int first = 0; first < scan.length; first += TEAMS) {
        const int count = imin(TEAMS, scan.length - first);
        if (warp_id() * (WARP / TEAM) < count)
            prepare(d, scan.scan_rows[first + imin(team_id(), count - 1)], head, block_id() * TEAMS,
                    tokens[team_id()]);
        __syncthreads();
        for (const Token *token = tokens; token < tokens + count; token++) {
            const ScanRow scan_row = token->scan_row;
            if (scan_row.from_committed) state = scan_row.from_zero ? Column{} : committed;
            const float y = advance(state, *token);
            if (scan_row.is_plain) committed = state;
            if (owns(0) && !in_team()) d.out[scan_row.row][head * d.value_dim + column] = y;
        }
        __syncthreads();
    }
    UNROLL
    for (int i = 0; i < VECTORS; i++)
        if (owns(i) && scan.plain_end) stored[i * TEAM + in_team()] = committed.at[i];
}

/* cuda_state_floats reserves room for this padding. */
int padded_keys(const lb_op &op) { return ceil_div(op.head_dim, 4) * 4; }

} // namespace

void gated_delta_net(Call &ctx) {
    save_or_restore_drafts(ctx);
    require_at_most(ctx.op.head_dim, MAX_KEY_DIM, "the delta rule's key size");
    const int heads = ctx.in[1].width;
    const int value_dim = ctx.out[0].width / heads;
    const int key_heads = (ctx.in[0].width - ctx.out[0].width) / 2 / ctx.op.head_dim;
    ctx.launch("delta_rule", delta_rule,
               {dim3(ceil_div(value_dim, TEAMS), heads, ctx.step.sequence_count), TEAMS * TEAM,
                sizeof(Token[TEAMS])},
               DeltaRule{ctx.in[0], ctx.in[1], ctx.in[2], ctx.out[0], ctx.state(), ctx.vector(0),
                         ctx.vector(1), key_heads, ctx.op.head_dim, padded_keys(ctx.op), value_dim,
                         (ctx.op.flags & LB_TILED_KEY_HEADS) != 0, ctx.step.plan, ctx.step.scans});
}

/* The state is a ring of the last inputs. All rows read it before any writes it. */
void conv(Call &ctx) {
    save_or_restore_drafts(ctx);
    const Rows x = ctx.in[0];
    const Rows out = ctx.out[0];
    const Rows rings = ctx.state();
    const int kept = ctx.columns(0) / x.width - 1;
    const int f = ctx.op.activation;
    const float *taps = ctx.vector(0);
    const step_plan s = ctx.step.plan;
    const Scan *scans = ctx.step.scans;
    ctx.each_value(x.width, [=] __device__(int row, int i) {
        const float *ring = rings[sequence_of(&s, row)->slot] + i;
        const int position = s.rows[row].position;
        float sum = 0;
        for (int age = 0, source = row; age <= imin(kept, position); age++) {
            const float value =
                source == LB_NONE ? ring[(position - age) % kept * x.width] : x[source][i];
            sum = fmaf(taps[(kept - age) * x.width + i], value, sum);
            if (source != LB_NONE) source = s.rows[source].parent;
        }
        out[row][i] = apply_activation(sum, f);
    });
    ctx.each_value(x.width, [=] __device__(int row, int i) {
        const lb_row &own_row = s.rows[row];
        if (!(own_row.flags & LB_ROW_DRAFT) &&
            own_row.position + kept >= scans[own_row.sequence].plain_end)
            rings[sequence_of(&s, row)->slot][own_row.position % kept * x.width + i] = x[row][i];
    });
}

void commit_states(Program &program, const Step &step, Progress &progress) {
    for (const lb_op *op = step.plan.first_op; op < step.plan.end_op; op++) {
        if (op->kind != LB_CONV && op->kind != LB_GATED_DELTA_NET) continue;
        Call ctx(program, *op, step, progress);
        launch_alone(ctx);
    }
}

bool fuse_delta_layer(Call &) { return false; }
