/* Writing to the KV cache. */
#include "cuda/call.cuh"

namespace {

Side next_side(Cache &c, int type) {
    const int start = c.head_bytes, bytes = c.padded_dim * KV_BITS[type] / 8;
    const int scales = type == LB_KV_F16 ? 0 : c.head_dim / BLOCK * (int)sizeof(half);
    c.head_bytes += LB_PAGE_TOKENS * (bytes + scales);
    return {type, start, bytes, start + LB_PAGE_TOKENS * bytes};
}

DEVICE uint32_t packed_word(int type, const uint8_t *codes, int index) {
    uint32_t word = 0;
    for (int i = 0; i < 8; i++) {
        if (type == LB_KV_Q8_0) word |= i < 4 ? (uint32_t)codes[4 * index + i] << 8 * i : 0;
        else if (type == LB_KV_Q4_0)
            word |= (uint32_t)codes[8 * index + i] << (i % 2 * 16 + i / 2 * 4);
        else word |= (uint32_t)(codes[8 * index + i] | (codes[24 + i] >> index & 1) << 3) << 4 * i;
    }
    return word;
}

/* A block for each row, head and side. */
__global__ void store_head(Cache c, step_plan s, Rows keys, Rows values) {
    const int row = block_id(), head = (int)blockIdx.y, d = thread_id();
    const Side side = blockIdx.z ? c.values : c.keys;
    const int cell = cell_of(slot_seen_by(&c.paging, &s, row, s.rows[row].position));
    float x = d < c.head_dim ? (blockIdx.z ? values : keys)[row][head * c.head_dim + d] : 0;
    if (side.type == LB_KV_F16) {
        if (d < c.padded_dim) ((half *)c.codes(side, cell, head))[d] = (half)pack_halves(x, 0);
        return;
    }

    /* The CPU's own quantiser, on one lane, so that both back ends hold the same codes. */
    float *floats = shared<float>();
    uint8_t *codes = (uint8_t *)(floats + c.head_dim) + warp_id() * BLOCK;
    floats[d] = rotated(x, c.head_dim, floats);
    __syncwarp();
    if (lane_id() == 0)
        c.scales(side, cell, head)[warp_id()] = kv_quantize(side.type, floats + d, codes);
    __syncwarp();
    const int words = side.position_bytes / 4 / (c.head_dim / BLOCK);
    if (lane_id() < words)
        ((uint32_t *)c.codes(side, cell, head))[warp_id() * words + lane_id()] =
            packed_word(side.type, codes, lane_id());
}

} // namespace

Cache cache_for(const lb_program_spec &program, lb_cache_spec spec) {
    require_at_most(spec.head_dim, MOST_HEAD_DIM, "a head's size");
    Cache c = {};
    c.paging = paging_for(&program, spec);
    c.heads = spec.heads;
    c.head_dim = spec.head_dim;
    c.padded_dim = ceil_div(spec.head_dim, 8) * 8;
    c.keys = next_side(c, spec.key_type);
    c.values = next_side(c, spec.value_type);
    return c;
}

void store_kv(Call &c) {
    const Cache &cache = c.cache();
    const int threads = threads_for_head(cache);
    c.launch("store_head", store_head,
             {dim3(c.rows, cache.heads, 2), threads, threads * (sizeof(float) + 1)}, cache,
             c.step.plan, c.in[0], c.in[1]);
}
