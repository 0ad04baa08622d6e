/* Brings an attention task's keys and values to shared memory as halves, a tile at a time and ahead
 * of their use. A tile of keys is followed by its values, unless the cache is latent. */
#pragma once

#include "cuda/attention/attention.cuh"

constexpr int ATTEND_THREADS = ATTEND_WARPS * WARP;

/* One task on one KV head. It lies in shared memory, which leaves the registers to the sums. */
struct HeadTask : AttentionTask {
    TaskLayout layout;
    int head;

    DEVICE bool is_tail() const { return path != LB_NONE; }
    DEVICE int row_of(const Attention &a, int query) const {
        return (first_query + query) / a.gqa_ratio;
    }
    DEVICE int head_of(const Attention &a, int query) const {
        return head * a.gqa_ratio + (first_query + query) % a.gqa_ratio;
    }

    /* Returns the positions between `from` and `to` that a query takes in this task. */
    DEVICE Visible visible(const Attention &a, int query, int from, int to) const {
        if (query >= count) return {};
        const RowRange &range = a.schedule().ranges[row_of(a, query)];
        from = imax(from, is_tail() ? range.tail : range.first);
        to = imin(to, is_tail() ? range.end : range.tail);
        return {from, (unsigned)imax(0, to - from)};
    }

    /* Returns what the thread's own query sees of the mask's block that holds a position. */
    DEVICE Visible visible_in_block(const Attention &a, int position) const {
        const int block = position / LB_BLOCK_TOKENS;
        const Visible seen =
            visible(a, thread_id(), block * LB_BLOCK_TOKENS, (block + 1) * LB_BLOCK_TOKENS);
        if (!seen.count) return seen;
        const int row = row_of(a, thread_id());
        if (block >= a.plan.rows[row].position / LB_BLOCK_TOKENS) return seen;
        const int blocks = a.mask.width / a.heads();
        return a.mask[row][head_of(a, thread_id()) * blocks + block] != 0 ? seen : Visible{};
    }

    /* A tile is known by its first position. These skip the blocks that no query sees, so all
     * threads must call them. */
    DEVICE int first_tile(const Attention &a) const {
        return unmasked_from(a, first / SLICE * SLICE);
    }
    DEVICE int tile_after(const Attention &a, int start) const {
        const int next = tile_end(start);
        return next % LB_BLOCK_TOKENS ? next : unmasked_from(a, next);
    }

    DEVICE int slices_in(int start) const {
        return (unsigned)(imin(tile_end(start), end) - start + SLICE - 1) / SLICE;
    }

  private:
    DEVICE int tile_end(int start) const { return (start | (tiling.slices * SLICE - 1)) + 1; }

    DEVICE int unmasked_from(const Attention &a, int start) const {
        while (a.mask.data && start < end && !__syncthreads_or(visible_in_block(a, start).count))
            start = (start / LB_BLOCK_TOKENS + 1) * LB_BLOCK_TOKENS;
        return start;
    }
};

static_assert(sizeof(HeadTask) <= TaskLayout::visible * sizeof(uint4));

/* Eight neighbouring threads fetch and expand each key. What lies outside the task becomes zeros,
 * since a weight of zero would not hide a stale NaN. */
class TileRing {
  public:
    DEVICE explicit TileRing(const Attention &attention)
        : a(attention), task(*shared<HeadTask>()), cache(a.cache),
          sequence(a.plan.sequences[task.sequence]),
          paged(task.is_tail() ? a.plan.places[task.path].paged : task.end),
          ahead(task.first_tile(a)) {
        KEEP_LOOP
        for (int i = 0; i < task.tiling.depth; i++) fetch();
    }

    /* Returns the next tile, which the caller names. It is whole after the block's next barrier,
     * and then `fetch` must be called. The tile before it stays valid up to that barrier. */
    DEVICE const uint4 *receive(int start, bool is_values) {
        await_groups(task.tiling.depth - 1);
        const bool is_ready = staging() == COPY_HALVES;
        uint4 *halves = halves_in(received);
        received = following(received, is_ready ? task.tiling.depth + 1 : 2);
        if (!is_ready) {
            __syncwarp();
            const KvLayout &layout = is_values ? cache.values : cache.keys;
            for_kv_type(layout.type,
                        [&](auto type) { expand<decltype(type)::value>(layout, start, halves); });
        }
        return halves;
    }

    /* Sends for one more tile. */
    DEVICE void fetch() {
        if (ahead < task.end) {
            if (!are_values_ahead) page_ahead = page_of(ahead);
            const KvLayout layout = are_values_ahead ? cache.values : cache.keys;
            const int keys = task.slices_in(ahead) * SLICE;
            KEEP_LOOP
            for (int key = own_key(); key < keys; key += KEYS_AT_ONCE) fetch_key(layout, key);
            are_values_ahead = !are_values_ahead && cache.operands() == 2;
            if (!are_values_ahead) ahead = task.tile_after(a, ahead);
        }
        fetched = following(fetched, task.tiling.depth + (staging() == COPY_HALVES ? 1 : 0));
        group_copies();
    }

  private:
    static constexpr int KEY_THREADS = 8;
    static constexpr int KEYS_AT_ONCE = ATTEND_THREADS / KEY_THREADS;
    static constexpr int EXPANDED_AT_ONCE = 2; /* vectors, whose loads overlap */

    struct Source {
        const uint8_t *codes;
        const half *scales;
    };

    const Attention &a;
    const HeadTask &task;
    const KvCache &cache;
    const lb_sequence sequence;
    const int paged;
    int ahead; /* the next tile to fetch */
    const uint8_t *page_ahead = nullptr;
    bool are_values_ahead = false;
    int fetched = 0, received = 0; /* slots */

    /* A tile of one slice falls to the last four warps, which have the fewest queries to score. */
    DEVICE static int own_key() { return threadIdx.x / KEY_THREADS ^ SLICE; }
    DEVICE static int in_key() { return threadIdx.x % KEY_THREADS; }
    DEVICE static int following(int slot, int slots) { return slot + 1 == slots ? 0 : slot + 1; }

    /* This lets the compiler leave the copies out of a Turing's kernel. */
    DEVICE Staging staging() const { return is_turing() ? READ_CODES : a.staging; }
    DEVICE int tile_keys() const { return task.tiling.slices * SLICE; }
    DEVICE int scored_vectors() const { return a.query_blocks * (BLOCK / 8); }
    DEVICE bool holds(int position) const { return position >= task.first && position < task.end; }

    DEVICE uint4 *halves_in(int slot) const {
        return shared<uint4>() + task.layout.halves + slot * tile_keys() * task.layout.half_row;
    }

    /* The ring of codes is always full, so the slot to fetch into is the one to expand from. */
    DEVICE uint4 *staged_codes(int key) const {
        return shared<uint4>() + task.layout.codes +
               (fetched * tile_keys() + key) * task.layout.code_row;
    }

    /* Returns the task's head in the page that a position has, or will have after a commit. */
    DEVICE const uint8_t *page_of(int position) const {
        return cache.head_at(cell_of(paged_location(&cache.paging, &sequence, position)),
                             task.head);
    }

    DEVICE Source source_of(const KvLayout &layout, const uint8_t *page, int position) const {
        unsigned offset = (unsigned)position % LB_PAGE_TOKENS;
        if (position >= paged && position < task.end) {
            const kv_location draft = location_seen_by(&cache.paging, &a.plan, task.path, position);
            page = cache.head_at(cell_of(draft), task.head);
            offset = draft.offset;
        }
        return {page + (layout.codes_at + offset * layout.position_bytes),
                (const half *)(page + (layout.scales_at + offset * layout.scale_bytes))};
    }

    /* The key's threads copy `count` values of type T, UNROLLED each at a time. */
    template <int UNROLLED, class T> DEVICE static void copy(T *to, const T *from, int count) {
        KEEP_LOOP
        for (int first = in_key(); first < count; first += UNROLLED * KEY_THREADS) {
            UNROLL
            for (int i = 0; i < UNROLLED * KEY_THREADS; i += KEY_THREADS)
                if (first + i < count) start_copy(to + first + i, from + first + i);
        }
    }

    DEVICE void fill_with_zeros(uint4 *key, int first_vector) const {
        KEEP_LOOP
        for (int i = first_vector + in_key(); i < scored_vectors(); i += KEY_THREADS) key[i] = {};
    }

    DEVICE void fetch_key(const KvLayout &layout, int key) const {
        const auto [codes, scales] = source_of(layout, page_ahead, ahead + key);
        const int vectors = layout.position_bytes / sizeof(uint4);
        if (staging() == COPY_HALVES) {
            uint4 *to = halves_in(fetched) + key * task.layout.half_row;
            const int copied = holds(ahead + key) ? vectors : 0;
            copy<4>(to, (const uint4 *)codes, copied);
            return fill_with_zeros(to, copied);
        }
        if (staging() == COPY_CODES) {
            uint4 *to = staged_codes(key);
            copy<2>(to, (const uint4 *)codes, vectors);
            return copy<1>((uint32_t *)(to + vectors), (const uint32_t *)scales,
                           layout.scale_bytes / sizeof(uint32_t));
        }
        prefetch_bytes(codes, layout.position_bytes, in_key(), KEY_THREADS);
        if (layout.scale_bytes && in_key() == 0) prefetch(scales);
    }

    template <int TYPE> DEVICE void expand(const KvLayout &layout, int start, uint4 *halves) const {
        KEEP_LOOP
        for (int key = own_key(); key < task.slices_in(start) * SLICE; key += KEYS_AT_ONCE) {
            uint4 *to = halves + key * task.layout.half_row;
            const int vectors = holds(start + key) ? cache.padded_dim / 8 : 0;
            if (staging() == COPY_CODES) {
                const uint8_t *codes = (const uint8_t *)staged_codes(key);
                expand_key<TYPE>(to, {codes, (const half *)(codes + layout.position_bytes)},
                                 vectors);
            } else {
                expand_key<TYPE>(to, source_of(layout, page_of(start), start + key), vectors);
            }
            fill_with_zeros(to, vectors);
        }
    }

    template <int TYPE> DEVICE static void expand_key(uint4 *to, Source from, int vectors) {
        KEEP_LOOP
        for (int first = in_key(); first < vectors; first += EXPANDED_AT_ONCE * KEY_THREADS) {
            uint4 v[EXPANDED_AT_ONCE];
            UNROLL
            for (int i = 0; i < EXPANDED_AT_ONCE; i++)
                v[i] = read_vec8<TYPE>(from.codes, from.scales,
                                       imin(first + i * KEY_THREADS, vectors - 1));
            UNROLL
            for (int i = 0; i < EXPANDED_AT_ONCE; i++)
                if (first + i * KEY_THREADS < vectors) to[first + i * KEY_THREADS] = v[i];
        }
    }
};
