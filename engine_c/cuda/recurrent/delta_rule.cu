/* The gated delta rule, by itself or with the convolution before it and the gated norm after it. It
 * goes token by token even in a prefill, because a chunked form would round differently. */
#include "cuda/recurrent/delta_rule.cuh"

namespace {

/* A team of lanes holds one column of a head's state in registers, for the whole step. A block
 * stages as many tokens at once as it has teams. */
constexpr int TEAM = 8;   /* lanes */
constexpr int TEAMS = 16; /* in a block */
constexpr int THREADS = TEAMS * TEAM;
constexpr int VECTORS = MAX_KEY_DIM / TEAM / 4; /* float4s in a lane */
constexpr int BLOCKS_PER_SM = 5;                /* 48 heads are then one wave on an RTX 3090 */
static_assert(THREADS == MAX_KEY_DIM);

constexpr float L2_NORM_EPSILON = 1e-6f;

/* What a block needs of a row. */
struct Token {
    float4 query[VECTORS][TEAM], key[VECTORS][TEAM];
    struct alignas(8) {
        float value; /* It becomes the output. */
        float update;
    } columns[TEAMS];
    struct alignas(16) Scalars {
        float decay, beta, key_dot_query;
        ScanMoves moves;
    } scalars;
    Sources<LAYER_TAPS> sources;
};

/* A lane's part of a column, a query or a key. */
struct Vector {
    float4 at[VECTORS];
};

DEVICE int in_team() { return thread_id() % TEAM; }
DEVICE int team_id() { return thread_id() / TEAM; }

DEVICE Vector own_part(const float4 (&whole)[VECTORS][TEAM]) {
    Vector part;
    UNROLL
    for (int i = 0; i < VECTORS; i++) part.at[i] = whole[i][in_team()];
    return part;
}

DEVICE float dot(const Vector &x, const Vector &y) {
    float even = 0;
    float odd = 0;
    UNROLL
    for (int i = 0; i < VECTORS; i++) {
        even = fmaf(x.at[i].z, y.at[i].z, fmaf(x.at[i].x, y.at[i].x, even));
        odd = fmaf(x.at[i].w, y.at[i].w, fmaf(x.at[i].y, y.at[i].y, odd));
    }
    return warp_reduce<TEAM>(even + odd, Sum());
}

/* Scales a vector to the given length. */
DEVICE Vector normalize(float4 (&whole)[VECTORS][TEAM], float length) {
    Vector x = own_part(whole);
    const float s = length / sqrtf(dot(x, x) + L2_NORM_EPSILON);
    UNROLL
    for (int i = 0; i < VECTORS; i++) {
        x.at[i] = {s * x.at[i].x, s * x.at[i].y, s * x.at[i].z, s * x.at[i].w};
        whole[i][in_team()] = x.at[i];
    }
    return x;
}

/* Advances a column by one token. Both sums are over the old state, so they overlap. */
DEVICE void advance(Vector &state, Token &token, Token::Scalars s) {
    auto &column = token.columns[team_id()];
    const Vector key = own_part(token.key);
    const float update = s.beta * fmaf(-s.decay, dot(state, key), column.value);
    const float output = fmaf(s.key_dot_query, update, s.decay * dot(state, own_part(token.query)));
    UNROLL
    for (int i = 0; i < VECTORS; i++)
        state.at[i] = updated(state.at[i], s.decay, key.at[i], update);
    __syncwarp();
    if (in_team() == 0) column = {output, update};
}

/* A block takes TEAMS columns of one head of one sequence. */
template <bool IS_LAYER> struct Block {
    const DeltaRule &d;
    const Scan scan = d.scans[blockIdx.z];
    const int head = (int)blockIdx.y;
    const int key_head = d.state.key_head(head);
    const int first_column = block_id() * TEAMS;
    Token *const tokens = shared<Token>();

    /* A thread stages one channel of the query and of the key, and one of the values. */
    DEVICE bool has_key() const { return thread_id() < d.state.key_dim; }
    DEVICE bool has_value() const { return first_column + thread_id() % TEAMS < d.state.value_dim; }
    DEVICE int keys() const { return d.state.key_heads * d.state.key_dim; }
    DEVICE int query_channel() const { return key_head * d.state.key_dim + thread_id(); }
    DEVICE int key_channel() const { return keys() + query_channel(); }
    DEVICE int value_channel() const {
        return 2 * keys() + head * d.state.value_dim + first_column + thread_id() % TEAMS;
    }

    /* The blocks of a group have the same query and key. */
    DEVICE int group_blocks() const { return d.state.group_size() * (int)gridDim.x; }
    DEVICE int place_in_group() const {
        return d.state.place_in_group(head) * (int)gridDim.x + block_id();
    }

    DEVICE float4 *stored(int vector) const {
        const int column = first_column + team_id();
        const int index = vector * TEAM + in_team();
        if (column >= d.state.value_dim || 4 * index >= d.state.padded_keys) return nullptr;
        return d.state.column(scan.slot, head, column) + index;
    }

    DEVICE const float *source(const ScanRow &row, int age) const {
        return IS_LAYER ? d.conv.source(scan, row, age) : d.qkv[row.lineage[0]];
    }

    DEVICE Filter<LAYER_TAPS> filter(bool exists, int channel) const {
        return IS_LAYER && exists ? d.conv.filter<LAYER_TAPS>(channel) : Filter<LAYER_TAPS>{};
    }

    DEVICE float input(const Token &token, const Filter<LAYER_TAPS> &filter, int channel) const {
        if (IS_LAYER) return filter(token.sources, channel);
        return __ldg(token.sources.by_age[0] + channel);
    }

    DEVICE static float activated(float x) { return IS_LAYER ? apply_activation(x, LB_SILU) : x; }

    /* Fills in the tokens' queries, keys and values. The loads of a batch are in flight together.
     */
    DEVICE void stage_inputs(int count) const {
        constexpr int BATCH = IS_LAYER ? TEAMS / LAYER_TAPS : TEAMS;
        constexpr int VALUES = TEAMS * TEAMS / THREADS;
        const auto query_filter = filter(has_key(), query_channel());
        const auto key_filter = filter(has_key(), key_channel());
        const auto value_filter = filter(has_value(), value_channel());
        const auto value_token = [](int i) { return (i * THREADS + thread_id()) / TEAMS; };
        float values[VALUES] = {};
        UNROLL
        for (int i = 0; i < VALUES; i++)
            if (has_value() && value_token(i) < count)
                values[i] = input(tokens[value_token(i)], value_filter, value_channel());
        KEEP_LOOP
        for (int first = 0; first < count; first += BATCH) {
            float query[BATCH] = {}, key[BATCH] = {};
            UNROLL
            for (int i = 0; i < BATCH && has_key(); i++) {
                query[i] = input(tokens[first + i], query_filter, query_channel());
                key[i] = input(tokens[first + i], key_filter, key_channel());
            }
            UNROLL
            for (int i = 0; i < BATCH && first + i < count; i++) {
                ((float *)tokens[first + i].query)[thread_id()] = activated(query[i]);
                ((float *)tokens[first + i].key)[thread_id()] = activated(key[i]);
            }
        }
        UNROLL
        for (int i = 0; i < VALUES && value_token(i) < count; i++)
            tokens[value_token(i)].columns[thread_id() % TEAMS].value = activated(values[i]);
    }

    /* Each team stages one token. Those beyond the last repeat its loads. */
    DEVICE void stage(const ScanRow &row, int count) const {
        Token &token = tokens[team_id()];
        const float a = __ldg(d.a[row.lineage[0]] + head);
        const float bias = __ldg(d.biases + head);
        const float b = __ldg(d.b[row.lineage[0]] + head);
        const float slope = __ldg(d.slopes + head);
        if (in_team() < LAYER_TAPS) token.sources.by_age[in_team()] = source(row, in_team());
        __syncthreads();
        stage_inputs(count);
        __syncthreads();
        if (warp_id() * (WARP / TEAM) < count) {
            const Vector query = normalize(token.query, 1 / sqrtf((float)d.state.key_dim));
            const float key_dot_query = dot(normalize(token.key, 1), query);
            if (in_team() == 0)
                token.scalars = {expf(slope * softplus(a + bias)), sigmoid(b), key_dot_query,
                                 row.moves};
        }
        __syncthreads();
    }

    /* Each team writes its token's outputs, and logs it if it is a draft. */
    DEVICE void write_results(int row, int draft) const {
        const Token &token = tokens[team_id()];
        const DeltaState &s = d.state;
        UNROLL
        for (int i = 0; i < TEAMS; i += TEAM) {
            const int column = first_column + i + in_team();
            if (column >= s.value_dim) continue;
            const auto results = token.columns[i + in_team()];
            d.out[row][head * s.value_dim + column] = results.value;
            if (draft != LB_NONE) s.logged_updates(draft, head)[column] = results.update;
        }
        if (draft == LB_NONE) return;
        if (block_id() == 0 && in_team() == 0) s.logged_decays(draft)[head] = token.scalars.decay;
        if (place_in_group() != 0) return;
        UNROLL
        for (int i = 0; i < VECTORS; i++)
            if (4 * (i * TEAM + in_team()) < s.padded_keys)
                s.logged_key(draft, key_head)[i * TEAM + in_team()] = token.key[i][in_team()];
    }

    DEVICE void run_rule() const {
        Vector state = {};
        Vector forks[FORK_LEVELS]; /* These lie in local memory, which only a tree touches. */
        UNROLL
        for (int i = 0; i < VECTORS; i++)
            if (stored(i) && scan.first_position) state.at[i] = *stored(i);
        for (int first = 0; first < scan.length; first += TEAMS) {
            const int count = imin(TEAMS, scan.length - first);
            const ScanRow &own_row = scan.scan_rows[first + imin(team_id(), count - 1)];
            stage(own_row, count);
            KEEP_LOOP
            for (int t = 0; t < count; t++) {
                const Token::Scalars scalars = tokens[t].scalars;
                const ScanMoves moves = scalars.moves;
                if (moves.fork_level != LB_NONE) {
                    if (moves.is_first_child) forks[moves.fork_level] = state;
                    else state = forks[moves.fork_level];
                }
                advance(state, tokens[t], scalars);
                if (!moves.is_last_plain) continue;
                UNROLL
                for (int i = 0; i < VECTORS; i++)
                    if (stored(i)) *stored(i) = state.at[i];
            }
            __syncthreads();
            if (team_id() < count) write_results(own_row.lineage[0], own_row.draft_index);
        }
    }

    /* The norm waits for the blocks of a head, and the ring of q and k for those of a group. */
    DEVICE void finish_layer() const {
        if (has_key()) {
            d.conv.log_drafts(scan, query_channel(), place_in_group(), group_blocks());
            d.conv.log_drafts(scan, key_channel(), place_in_group(), group_blocks());
        }
        if (has_value()) {
            d.conv.log_drafts(scan, value_channel(), thread_id() / TEAMS, THREADS / TEAMS);
            if (thread_id() < TEAMS) d.conv.advance_ring(scan, value_channel());
        }
        __syncthreads();
        int *counters = d.counters + blockIdx.z * (d.state.heads + d.state.key_heads);
        const bool is_for_head = thread_id() == 0;
        const bool is_last =
            thread_id() < 2 &&
            arrives_last(counters + (is_for_head ? head : d.state.heads + key_head),
                         is_for_head ? (int)gridDim.x : group_blocks());
        const bool ends_head = __syncthreads_or(is_last && is_for_head);
        const bool ends_group = __syncthreads_or(is_last && !is_for_head);
        if (ends_group && has_key()) {
            d.conv.advance_ring(scan, query_channel());
            d.conv.advance_ring(scan, key_channel());
        }
        if (!ends_head) return;
        const int share = d.gated_norm.rows_per_warp();
        const int end = scan.first_row + scan.length;
        for (int row = scan.first_row + warp_id() * share; row < end; row += THREADS / WARP * share)
            d.gated_norm.apply(head, row, end);
    }
};

template <bool IS_LAYER>
__global__ __launch_bounds__(THREADS,
                             BLOCKS_PER_SM) void delta_rule(const __grid_constant__ DeltaRule d) {
    const Block<IS_LAYER> block = {d};
    if (IS_LAYER) d.gated_norm.prefetch_weights();
    block.run_rule();
    if (IS_LAYER) block.finish_layer();
}

} // namespace

void launch_delta_rule(Call &c, const DeltaRule &d) {
    const bool is_layer = d.counters != nullptr;
    const dim3 blocks(ceil_div(d.state.value_dim, TEAMS), d.state.heads, c.step.sequence_count);
    c.launch("delta_rule", is_layer ? delta_rule<true> : delta_rule<false>,
             {blocks, THREADS, sizeof(Token[TEAMS])}, d);
}

void gated_delta_net(Call &c) { launch_delta_rule(c, delta_rule_of(c)); }
