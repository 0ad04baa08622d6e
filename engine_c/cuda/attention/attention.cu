/* Merges attention's partial results. The same launch applies the gate, and encodes the result for
 * the output projection. */
#include "cuda/attention/attention.cuh"

namespace {

constexpr int MERGE_BATCH = 8; /* partial results whose loads are in flight at once */

struct Output {
    const float *sinks; /* by query head, or null */
    Rows gates;         /* of LB_MUL_ACT, if they have data */
    int values_per_gate, activation;
    Rows out;
    EncodedInput encoded;
};

/* One dimension of a partial result. */
struct Partial {
    OnlineSoftmax softmax;
    float sum = 0;

    DEVICE void merge_with(Partial next) {
        sum = merged_value(sum, next.sum, softmax.merge_with(next.softmax));
    }
};

DEVICE Partial partial_at(const Attention &a, int index, int head, int d) {
    const int partial = a.partial(index, head);
    return {a.softmaxes[partial], a.sums[partial][place_in_sums(d)]};
}

/* Merges the partial results from `first` to `last`. One alone comes out as it went in. */
DEVICE Partial merged(const Attention &a, int first, int last, int head, int d) {
    Partial all;
    if (first == last) {
        all.merge_with(partial_at(a, first, head, d));
        return all;
    }
    for (; first <= last; first += MERGE_BATCH) {
        Partial batch[MERGE_BATCH];
        UNROLL
        for (int i = 0; i < MERGE_BATCH; i++)
            batch[i] = partial_at(a, imin(first + i, last), head, d);
        UNROLL
        for (int i = 0; i < MERGE_BATCH; i++)
            if (first + i <= last) all.merge_with(batch[i]);
    }
    return all;
}

DEVICE Partial whole_row(const Attention &a, int row, int head, int d) {
    const RowRange range = a.schedule().ranges[row];
    const auto index_of = [&](int split) {
        return range.partial_offset + piece_of(split, range.cut_from);
    };
    const Partial tail =
        range.tail < range.end ? partial_at(a, a.tail_index(row), head, d) : Partial();
    const int end = range.first < range.tail ? split_of(range.tail - 1) + 1 : 0;
    Partial all;
    for (int split = split_of(range.first); split < end; split = section_end(split)) {
        const int last = imin(section_end(split), end) - 1;
        all.merge_with(merged(a, index_of(split), index_of(last), head, d));
    }
    all.merge_with(tail);
    return all;
}

/* Each block takes one query head of one row. */
__global__
__launch_bounds__(MAX_CUDA_LATENT_HEAD_DIM) void merge_splits(const __grid_constant__ Attention a,
                                                              const __grid_constant__ Output to) {
    const int row = a.first_row + (int)blockIdx.y;
    const int head = block_id();
    const int d = thread_id();
    const int width = a.cache.value_dim;
    const int first_column = head * width;
    const float gate =
        to.gates.data && d < width ? to.gates[row][(first_column + d) / to.values_per_gate] : 0;
    Partial all = whole_row(a, row, head, imin(d, a.cache.summed_dim - 1));
    if (to.sinks) all.merge_with({{to.sinks[head] * LOG2_E, 1}, 0});
    float y = all.sum / all.softmax.sum;
    float *values = shared<float>();
    if (is_quantized_kv(a.cache.values.type)) y = unrotated(y, a.cache.head_dim, values);
    if (to.gates.data) y *= apply_activation(gate, to.activation);
    if (d < width) to.out[row][first_column + d] = y;
    if (!to.encoded.forms[BYTES]) return;

    values[d] = y;
    __syncthreads();
    const int first = d / 4 * BLOCK; /* of this quad's block */
    if (warp_id() * (WARP / 4) * BLOCK >= width) return;
    encode_blocks(to.encoded, first < width ? row : LB_NONE, first_column + first,
                  [&](int column) { return values[column - first_column]; });
}

Output output_of(Call &call) {
    Output to = {};
    to.sinks = call.op.weights[0] ? call.vector(0) : nullptr;
    to.out = call.out[0];
    std::optional<Call> gate = call.next(LB_MUL_ACT);
    const int buffer = call.op.out[0];
    const bool is_gated = gate && gate->op.out[0] == buffer && gate->op.in[0] != buffer;
    if (is_gated) {
        call.absorb(*gate);
        to.gates = gate->in[0];
        to.values_per_gate = to.out.width / to.gates.width;
        to.activation = gate->op.activation;
    }
    if (call.cache().value_dim % BLOCK == 0)
        to.encoded = block_encodings_ahead(is_gated ? *gate : call);
    return to;
}

} // namespace

void attend_with(Call &call, const half *queries) {
    Program &program = call.program;
    const KvCache &cache = call.cache();
    const int heads = call.in[0].width / cache.head_dim;
    const int schedule = program.schedule_of[&call.op - program.spec.ops];
    const size_t partials = (size_t)cuda_max_partials(&program.spec) * heads;
    Attention a = {};
    a.cache = cache;
    a.staging = staging_for(program.gpu, cache);
    a.plan = call.step.plan;
    a.first_round = call.progress.is_dry_run ? nullptr : call.step.schedules + schedule;
    a.gqa_ratio = heads / cache.n_kv_heads;
    a.query_blocks = ceil_div(cache.head_dim, BLOCK);
    a.scale = call.op.scalar * LOG2_E;
    a.queries = queries;
    a.mask = call.in[1];
    a.softmaxes = call.take<OnlineSoftmax>(partials);
    a.sums = call.take_rows(partials, cuda_whole_blocks(cache.summed_dim));
    a.tasks_done = program.counters;

    const Output to = output_of(call);
    const int threads = threads_for_head(cache);
    const int rounds = cuda_attention_rounds(call.rows);
    for (int round = 0; round < rounds; round++) {
        a.round = round;
        a.first_row = round_start(round, rounds, call.rows);
        const int rows = round_start(round + 1, rounds, call.rows) - a.first_row;
        launch_attend(call, a);
        call.launch("merge_splits", merge_splits,
                    {dim3(heads, rows), threads, threads * sizeof(float)}, a, to);
    }
}
