/* Lays out a KV cache, and commits drafts to it. */
#include "cuda/call.cuh"

namespace {

KvLayout append_layout(KvCache &cache, int type) {
    require_at_most(KV_BITS[type], 16, "the bits of a cached value");
    const int start = cache.head_bytes;
    const int bytes = cache.padded_dim * KV_BITS[type] / 8;
    const int with_scales = (int)cuda_kv_bytes(type, cache.head_dim);
    cache.head_bytes += LB_PAGE_TOKENS * with_scales;
    return {type, start, start + LB_PAGE_TOKENS * bytes, bytes, with_scales - bytes};
}

constexpr int COMMIT_WARPS = 8;

/* As many caches as a kernel's parameters have room for. */
struct CacheList {
    static constexpr int ROOM = 40;
    KvCache caches[ROOM];
};

template <class T> DEVICE void copy_in_warp(void *to, const void *from, int bytes) {
    UNROLL_4
    for (int i = lane_id(); i < bytes / (int)sizeof(T); i += WARP)
        ((T *)to)[i] = __ldg((const T *)from + i);
}

/* Each block copies one row of one cache from the draft page, where its step has left it. */
__global__ void commit_cells(const __grid_constant__ CacheList list, step_plan plan,
                             const int *draft_indices) {
    const KvCache &cache = list.caches[blockIdx.y];
    const int row = block_id();
    const int from = cell_of({cache.paging.draft_page, draft_indices[row]});
    const int to =
        cell_of(paged_location(&cache.paging, sequence_of(&plan, row), plan.rows[row].position));
    for (int i = warp_id(); i < cache.operands() * cache.n_kv_heads; i += COMMIT_WARPS) {
        const KvLayout &layout = i < cache.n_kv_heads ? cache.keys : cache.values;
        const int head = i % cache.n_kv_heads;
        copy_in_warp<uint32_t>(cache.codes(layout, to, head), cache.codes(layout, from, head),
                               layout.position_bytes);
        copy_in_warp<half>(cache.scales(layout, to, head), cache.scales(layout, from, head),
                           layout.scale_bytes);
    }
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

void commit_caches(Program &program, const Step &step, Progress &progress) {
    std::vector<const lb_op *> stores;
    for (const lb_op *op = step.plan.first_op; op < step.plan.end_op; op++)
        if (op->kind == LB_STORE_KV) stores.push_back(op);
    for (size_t first = 0; first < stores.size(); first += CacheList::ROOM) {
        const int count = imin(CacheList::ROOM, (int)(stores.size() - first));
        CacheList list = {};
        for (int i = 0; i < count; i++) list.caches[i] = program.caches[stores[first + i]->cache];
        Call call(program, *stores[first], step, progress);
        call.launch("commit_cells", commit_cells, {dim3(call.rows, count), COMMIT_WARPS * WARP},
                    list, step.plan, step.draft_indices);
    }
}
