/* The first half of attention's work on a tile: its keys become weights in shared memory. */
#pragma once

#include "cuda/attention/staging.cuh"

/* A query's reference rises only for a score that is this far above it, so sums are seldom
 * rescaled. A weight of up to 2^8 is as precise a half as one of up to 1. */
constexpr float HEADROOM = 8;

/* Reduces over the eight lanes that hold the same queries. */
template <class F> DEVICE float across_quads(float x, F combine) {
    UNROLL
    for (int distance = 4; distance < WARP; distance *= 2)
        x = combine(x, __shfl_xor_sync(~0u, x, distance));
    return x;
}

/* The block's task, and the places where scoring leaves its results for the sums. */
struct TaskView {
    const Attention &a;
    const HeadTask &task;
    const TaskLayout &layout;

    DEVICE explicit TaskView(const Attention &attention)
        : a(attention), task(*shared<HeadTask>()), layout(task.layout) {}

    template <class T> DEVICE static T *at(int offset) { return (T *)(shared<uint4>() + offset); }

    /* The weights of a slice and an n-tile are two matrices of eight keys. */
    DEVICE uint4 *weights_of(int slice, int n) const {
        return at<uint4>(layout.weights) + (slice * layout.n_tiles + n) * SLICE;
    }

    DEVICE float2 &factors_of(int slice, int n) const {
        return at<float2>(layout.factors)[(slice * layout.n_tiles + n) * 4 + in_quad()];
    }
};

/* The n-tiles go round the warps, and each warp has at most N_TILES of them. */
template <int N_TILES> class Scorer : TaskView {
  public:
    DEVICE explicit Scorer(const Attention &attention) : TaskView(attention) {}

    /* Queries lie by n-tile, block and lane. */
    DEVICE void stage_queries() const {
        for (int n = warp_id(); n < layout.n_tiles; n += ATTEND_WARPS) {
            const int query = imin(N_TILE * n + quad_id(), task.count - 1);
            const size_t index = (size_t)task.row_of(a, query) * a.heads() + task.head_of(a, query);
            const uint4 *from = (const uint4 *)(a.queries + index * a.query_blocks * BLOCK);
            uint4 *to = at<uint4>(layout.queries) + n * a.query_blocks * WARP;
            UNROLL_4
            for (int block = 0; block < a.query_blocks; block++)
                start_copy(to + block * WARP + lane_id(), from + 4 * block + in_quad());
        }
    }

    DEVICE void note_visible(Visible seen) const {
        if (thread_id() < layout.n_tiles * N_TILE) at<Visible>(layout.visible)[thread_id()] = seen;
    }

    DEVICE void begin_split() {
        UNROLL
        for (int i = 0; i < 2 * N_TILES; i++) softmaxes[i / 2][i % 2] = OnlineSoftmax();
    }

    /* Writes the weights of a tile's keys, and says whether any reference has risen. */
    DEVICE bool weigh_tile(const uint4 *keys, int start, int slices) {
        if (layout.shares_keys) return weigh_shared_keys(keys, start, slices);
        return weigh_own_tiles<N_TILES>(keys, start, slices);
    }

    /* At the end of a split, each of the lanes that share some queries takes one of them. */
    DEVICE static int own_query() {
        return N_TILE * scored_tile(quad_id() / 2) + 2 * in_quad() + quad_id() % 2;
    }

    DEVICE OnlineSoftmax own_softmax() const {
        OnlineSoftmax own;
        UNROLL
        for (int i = 0; i < 2 * N_TILES; i++) {
            if (scored_tile(i / 2) >= layout.n_tiles) break;
            const OnlineSoftmax softmax = softmaxes[i / 2][i % 2];
            const float sum = across_quads(softmax.sum, Sum());
            if (quad_id() == i) own = {softmax.reference, sum};
        }
        return own;
    }

  private:
    /* A lane has two queries of each n-tile. Its softmaxes sum only its own keys. */
    OnlineSoftmax softmaxes[N_TILES][2];

    DEVICE static int scored_tile(int i) { return warp_id() + ATTEND_WARPS * i; }

    /* The warp has at most N n-tiles. */
    template <int N> DEVICE bool weigh_own_tiles(const uint4 *keys, int start, int slices) {
        if (scored_tile(N - 1) >= layout.n_tiles) {
            if constexpr (N > 1) return weigh_own_tiles<N - 1>(keys, start, slices);
            return false;
        }
        bool has_risen = false;
        KEEP_LOOP
        for (int slice = 0; slice < slices; slice++) {
            float dots[N][4] = {};
            score(dots, keys, slice, warp_id());
            has_risen |= softmax(dots, start, slice);
        }
        return has_risen;
    }

    DEVICE bool weigh_shared_keys(const uint4 *keys, int start, int slices) {
        float4 *scores = at<float4>(layout.scores) + lane_id();
        const int own_slice = warp_id() & (task.tiling.slices - 1);
        static_assert(MAX_SLICES == 4, "half of 2 or of 4 is its logarithm");
        const int n = warp_id() >> task.tiling.slices / 2;
        if (own_slice < slices && n < layout.n_tiles) {
            float dots[1][4] = {};
            score(dots, keys, own_slice, n);
            scores[warp_id() * WARP] = {dots[0][0], dots[0][1], dots[0][2], dots[0][3]};
        }
        __syncthreads();
        if (warp_id() >= layout.n_tiles) return false;
        bool has_risen = false;
        KEEP_LOOP
        for (int slice = 0; slice < slices; slice++) {
            const float4 s = scores[(warp_id() * task.tiling.slices + slice) * WARP];
            float dots[1][4] = {{s.x, s.y, s.z, s.w}};
            has_risen |= softmax(dots, start, slice);
        }
        return has_risen;
    }

    template <int N>
    DEVICE void score(float (&dots)[N][4], const uint4 *keys, int slice, int first_tile) const {
        const int blocks = a.query_blocks;
        const uint4 *key =
            keys + (slice * SLICE + lane_id() % 16) * layout.half_row + lane_id() / 16;
        const uint4 *query = at<uint4>(layout.queries) + first_tile * blocks * WARP + lane_id();
        UNROLL_4
        for (int block = 0; block < blocks; block++) {
            uint32_t k[2][4];
            load_matrices(k[0], key + 4 * block);
            load_matrices(k[1], key + 4 * block + 2);
            UNROLL
            for (int i = 0; i < N; i++) {
                const uint4 q = query[(i * ATTEND_WARPS * blocks + block) * WARP];
                const uint32_t b[] = {q.x, q.y, q.z, q.w};
                mma_f16_k16(dots[i], k[0], b);
                mma_f16_k16(dots[i], k[1], b + 2);
            }
        }
    }

    /* Turns a slice's products into weights. What it does for a query depends on no other. */
    template <int N> DEVICE bool softmax(float (&x)[N][4], int start, int slice) {
        const int position = start + slice * SLICE + quad_id();
        bool rises = false;
        UNROLL
        for (int i = 0; i < 4 * N; i++) {
            const int query = N_TILE * scored_tile(i / 4) + 2 * in_quad() + i % 2;
            const Visible seen = at<Visible>(layout.visible)[query];
            const bool counts = (unsigned)(position + i / 2 % 2 * 8 - seen.first) < seen.count;
            float &score = x[i / 4][i % 4];
            score = counts ? score * a.scale : -INFINITY;
            rises |= score > softmaxes[i / 4][i % 2].reference + HEADROOM;
        }
        rises = in_any_lane(rises);
        float factors[N][2];
        UNROLL
        for (int i = 0; i < 2 * N; i++) factors[i / 2][i % 2] = 1;
        if (rises) {
            UNROLL
            for (int i = 0; i < 2 * N; i++) {
                OnlineSoftmax &own = softmaxes[i / 2][i % 2];
                const float top = across_quads(fmaxf(x[i / 2][i % 2], x[i / 2][i % 2 + 2]),
                                               [](float p, float q) { return fmaxf(p, q); });
                if (top > own.reference + HEADROOM)
                    factors[i / 2][i % 2] = own.merge_with({top, 0}).x;
            }
        }
        UNROLL
        for (int i = 0; i < N; i++) {
            OnlineSoftmax(&own)[2] = softmaxes[i];
            if (quad_id() == 0) factors_of(slice, scored_tile(i)) = {factors[i][0], factors[i][1]};
            UNROLL
            for (int side = 0; side < 2; side++) {
                const uint32_t pair =
                    pack_halves(own[0].weight(x[i][2 * side]), own[1].weight(x[i][2 * side + 1]));
                ((uint32_t *)weights_of(slice, scored_tile(i)))[side * WARP + lane_id()] = pair;
                own[0].sum += low_half(pair);
                own[1].sum += high_half(pair);
            }
        }
        return rises;
    }
};
