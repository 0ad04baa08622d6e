/* Writes to the KV cache. */
#include "cuda/call.cuh"

namespace {

KvLayout append_layout(KvCache &cache, int type) {
    require_at_most(KV_BITS[type], 16, "the bits of a cached value");
    const int start = cache.head_bytes;
    const int bytes = cache.padded_dim * KV_BITS[type] / 8;
    cache.head_bytes += LB_PAGE_TOKENS * (int)cuda_kv_bytes(type, cache.head_dim);
    return {type, start, bytes, start + LB_PAGE_TOKENS * bytes};
}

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

/* Each block stores one head of one row: its key if z is 0, or else its value. */
__global__ __launch_bounds__(MAX_CUDA_LATENT_HEAD_DIM) void store_head(KvCache cache,
                                                                       step_plan step, Rows keys,
                                                                       Rows values) {
    const int row = block_id();
    const int head = (int)blockIdx.y;
    const int d = thread_id();
    const KvLayout layout = blockIdx.z ? cache.values : cache.keys;
    const int cell = cell_of(location_seen_by(&cache.paging, &step, row, step.rows[row].position));
    float x = d < cache.head_dim ? (blockIdx.z ? values : keys)[row][head * cache.head_dim + d] : 0;
    if (layout.type == LB_KV_F16) {
        if (d < cache.padded_dim)
            ((half *)cache.codes(layout, cell, head))[d] = (half)pack_halves(x, 0);
        return;
    }

    /* One lane runs the CPU's own quantiser, so that both back ends hold the same codes. */
    float *floats = shared<float>();
    uint8_t *codes = (uint8_t *)(floats + cache.head_dim) + warp_id() * BLOCK;
    floats[d] = rotated(x, cache.head_dim, floats);
    __syncwarp();
    if (lane_id() == 0)
        cache.scales(layout, cell, head)[warp_id()] = kv_quantize(layout.type, floats + d, codes);
    __syncwarp();
    const int words = layout.position_bytes / 4 / (cache.head_dim / BLOCK);
    if (lane_id() < words)
        ((uint32_t *)cache.codes(layout, cell, head))[warp_id() * words + lane_id()] =
            packed_word(layout.type, codes, lane_id());
}

} // namespace

KvCache cache_for(const lb_program_spec &program, lb_cache_spec spec) {
    require_at_most(spec.head_dim, spec.latent_dim ? MAX_CUDA_LATENT_HEAD_DIM : MAX_CUDA_HEAD_DIM,
                    "a head's size");
    require_at_most(summed_dim_of(spec), MAX_CUDA_HEAD_DIM, "a latent's size");
    KvCache cache = {};
    cache.paging = paging_for(&program, spec);
    cache.n_kv_heads = spec.n_kv_heads;
    cache.head_dim = spec.head_dim;
    cache.padded_dim = cuda_padded_head_dim(spec.head_dim);
    cache.value_dim = value_dim_of(spec);
    cache.summed_dim = summed_dim_of(spec);
    cache.keys = append_layout(cache, spec.key_type);
    cache.values = spec.latent_dim ? cache.keys : append_layout(cache, spec.value_type);
    return cache;
}

void store_kv(Call &ctx) {
    save_or_restore_drafts(ctx);
    const KvCache &cache = ctx.cache();
    const int threads = threads_for_head(cache);
    const size_t shared_bytes = threads * (sizeof(float) + 1); /* a value and a code for each */
    const int operands = ctx.op.in[1] == LB_NONE ? 1 : 2;
    ctx.launch("store_head", store_head,
               {dim3(ctx.rows, cache.n_kv_heads, operands), threads, shared_bytes}, cache,
               ctx.step.plan, ctx.in[0], ctx.in[1]);
}

void commit_caches(Program &program, const Step &step, Progress &progress) {
    for (const lb_op *op = step.plan.first_op; op < step.plan.end_op; op++) {
        if (op->kind != LB_STORE_KV) continue;
        Call ctx(program, *op, step, progress);
        launch_alone(ctx);
    }
}

bool fuse_head_inputs(Call &) { return false; }
