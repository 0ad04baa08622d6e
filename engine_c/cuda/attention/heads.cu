/* Prepares attention's inputs in one launch. Each head may get a norm, RoPE and a scale.
 * Keys and values then go to the KV cache, and queries to scratch memory as halves. */
#include <map>

#include "cuda/attention/attention.cuh"
#include "cuda/attention/rope.cuh"
#include "cuda/norm.cuh"

namespace {

/* How heads are made from a buffer. The parts apply in this order, and each may be missing. */
struct Recipe {
    Rows from;
    int head_dim; /* 0 until some op has said what a head is */
    Norm norm;
    Rope rope;
    int period; /* of LB_POSITION_SCALE */
    float beta;

    /* Returns false if its heads are known to have another size. */
    bool take_heads_of(int size) {
        if (!head_dim) head_dim = size;
        return head_dim == size;
    }

    /* A whole block calls this, with a thread for each dimension. */
    DEVICE float value(const step_plan &plan, int row, int head) const {
        const float *raw = from[row] + head * head_dim;
        const auto plain = [&](int d) { return raw[d]; };
        const float scale = norm.weights ? norm.scale_in_block(plain, shared<float>()) : 1;
        const auto normalized = [&](int d) {
            return norm.weights ? norm.normalized(raw[d], scale, d) : raw[d];
        };
        if (thread_id() >= head_dim) return 0;
        const float x = rope.dimension(row, thread_id(), normalized);
        return period ? x * position_factor(plan.rows[row].position, period, beta) : x;
    }
};

enum Operand { QUERIES, KEYS, VALUES, OPERANDS };

struct HeadInputs {
    Recipe recipes[OPERANDS]; /* empty for an operand that the launch leaves out */
    KvCache cache;
    step_plan plan;
    half *queries;

    __host__ __device__ int heads(int operand) const {
        return recipes[operand].from.width / cache.head_dim;
    }
};

/* Returns one word of a block's codes, laid out as cache.cuh describes. */
DEVICE uint32_t packed_word(int type, const uint8_t *codes, int index) {
    uint32_t word = 0;
    switch ((lb_kv_type)type) {
    case LB_KV_Q8_0:
        for (int i = 0; i < 4; i++) word |= (uint32_t)codes[4 * index + i] << 8 * i;
        break;
    case LB_KV_Q4_0:
        for (int i = 0; i < 8; i++)
            word |= (uint32_t)codes[8 * index + i] << (i % 2 * 16 + i / 2 * 4);
        break;
    case LB_KV_TQ3_0:
        for (int i = 0; i < 8; i++)
            word |= (uint32_t)(codes[8 * index + i] | (codes[24 + i] >> index & 1) << 3) << 4 * i;
        break;
    case LB_KV_F32:
    case LB_KV_F16:
    case LB_KV_TYPE_COUNT: break;
    }
    return word;
}

/* A block's floats and codes are padded, so that the threads that quantise use different banks. */
struct QuantizedBlock {
    float values[BLOCK];
    uint8_t codes[BLOCK + sizeof(float)];
};

/* One thread runs the CPU's own quantiser on each block, so both back ends hold the same codes. */
DEVICE void store_quantized(const KvLayout &layout, uint8_t *codes, half *scales, float x) {
    QuantizedBlock *blocks = shared<QuantizedBlock>();
    blocks[warp_id()].values[lane_id()] = x;
    __syncthreads();
    if (thread_id() < warp_count()) {
        QuantizedBlock &block = blocks[thread_id()];
        scales[thread_id()] = kv_quantize(layout.type, block.values, block.codes);
    }
    __syncthreads();
    const int words = layout.position_bytes / (int)sizeof(uint32_t) / warp_count();
    if (lane_id() < words)
        ((uint32_t *)codes)[warp_id() * words + lane_id()] =
            packed_word(layout.type, blocks[warp_id()].codes, lane_id());
}

/* Each block takes one head of one row. */
__global__
__launch_bounds__(MAX_CUDA_LATENT_HEAD_DIM) void prepare_heads(const
                                                               __grid_constant__ HeadInputs in) {
    const KvCache &cache = in.cache;
    const int row = (int)blockIdx.y;
    const int d = thread_id();
    int operand = QUERIES;
    int head = block_id();
    while (head >= in.heads(operand)) head -= in.heads(operand++);
    const KvLayout &layout = operand == VALUES ? cache.values : cache.keys;
    float x = in.recipes[operand].value(in.plan, row, head);
    if (is_quantized_kv(layout.type)) x = rotated(x, cache.head_dim, shared<float>());
    if (operand == QUERIES) {
        const size_t query = (size_t)row * in.heads(QUERIES) + head;
        in.queries[query * thread_count() + place_in_query(d)] = (half)pack_halves(x, 0);
        return;
    }
    const int position = in.plan.rows[row].position;
    const int cell = cell_of(location_seen_by(&cache.paging, &in.plan, row, position));
    uint8_t *codes = cache.codes(layout, cell, head);
    if (is_quantized_kv(layout.type))
        store_quantized(layout, codes, cache.scales(layout, cell, head), x);
    else if (d < cache.padded_dim) ((half *)codes)[d] = (half)pack_halves(x, 0);
}

/* Follows a run of ops, and notes what they make of each buffer without writing any. */
class Pattern {
  public:
    explicit Pattern(const Call &first) : plan(first.step.plan) {}

    /* Returns false if the op cannot join the run. */
    bool add(const Call &call) {
        if (!follow(call)) return false;
        calls.push_back(call);
        return true;
    }

    /* The run must end in the cache or in attention, with no use left for the values on the way. */
    bool is_complete() const {
        const lb_op &last = calls.back().op;
        if (last.kind != LB_STORE_KV && last.kind != LB_ATTENTION) return false;
        return std::all_of(pending.begin(), pending.end(), [&](const auto &entry) {
            return writes(last, entry.first) || !is_needed_after(plan, last, entry.first);
        });
    }

    void launch() {
        Call &last = calls.back();
        in.cache = last.cache();
        in.plan = plan;
        const int threads = threads_for_head(in.cache);
        if (attends())
            in.queries = last.take<half>((size_t)last.rows * in.heads(QUERIES) * threads);
        const int heads = in.heads(QUERIES) + in.heads(KEYS) + in.heads(VALUES);
        last.launch("prepare_heads", prepare_heads,
                    {dim3(heads, last.rows), threads, threads / BLOCK * sizeof(QuantizedBlock)},
                    in);
        if (attends()) attend_with(last, in.queries);
        for (size_t i = 1; i < calls.size(); i++) calls[0].absorb(calls[i]);
    }

  private:
    const step_plan &plan;
    std::vector<Call> calls;
    std::map<int, Recipe> pending; /* by buffer */
    int cache = LB_NONE;
    HeadInputs in = {};

    bool attends() const { return in.recipes[QUERIES].from.width; }

    bool follow(const Call &call) {
        if (attends()) return false;
        const lb_op &op = call.op;
        switch (op.kind) {
        case LB_STORE_KV:
            return cache == LB_NONE && take(call, 0, KEYS) &&
                   (op.in[1] == LB_NONE || take(call, 1, VALUES));
        case LB_ATTENTION: return !pending.count(op.in[1]) && take(call, 0, QUERIES);
        case LB_RMS_NORM: return extend(call, op.in[0], call.columns(0));
        case LB_ROPE: return !pending.count(op.in[0]) && extend(call, op.out[0], op.head_dim);
        case LB_POSITION_SCALE: return extend(call, op.out[0], recipe_of(call, op.out[0]).head_dim);
        default: return false;
        }
    }

    Recipe recipe_of(const Call &call, int buffer) const {
        return pending.count(buffer) ? pending.at(buffer) : Recipe{call.program.buffers[buffer]};
    }

    /* Adds the op to its input's recipe, unless that has the same part already, or a later one. */
    bool extend(const Call &call, int buffer, int head_dim) {
        const lb_op &op = call.op;
        Recipe recipe = recipe_of(call, buffer);
        if (!recipe.take_heads_of(head_dim) || recipe.period) return false;
        if (op.kind == LB_POSITION_SCALE) {
            recipe.period = op.period;
            recipe.beta = op.scalar;
        } else if (op.kind == LB_ROPE && !recipe.rope.pairs()) {
            recipe.rope = rope_of(call);
        } else if (op.kind == LB_RMS_NORM && !pending.count(buffer)) {
            recipe.norm = norm_of(op);
        } else {
            return false;
        }
        pending[op.out[0]] = recipe;
        return true;
    }

    bool take(const Call &call, int input, Operand operand) {
        Recipe recipe = recipe_of(call, call.op.in[input]);
        if (cache != LB_NONE && cache != call.op.cache) return false;
        if (!recipe.take_heads_of(call.cache().head_dim)) return false;
        cache = call.op.cache;
        in.recipes[operand] = recipe;
        return true;
    }
};

void launch_plain(Call &call) {
    Pattern pattern(call);
    pattern.add(call);
    pattern.launch();
}

} // namespace

void store_kv(Call &call) { launch_plain(call); }
void attention(Call &call) { launch_plain(call); }

bool fuse_head_inputs(Call &first) {
    Pattern pattern(first);
    std::optional<Pattern> longest;
    for (std::optional<Call> call = first; pattern.add(*call);) {
        if (pattern.is_complete()) longest.emplace(pattern);
        const std::optional<Call> later = call->next();
        if (!later) break;
        call.emplace(*later);
    }
    if (longest) longest->launch();
    return longest.has_value();
}
