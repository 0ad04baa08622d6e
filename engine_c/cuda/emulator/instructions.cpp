#include "instructions.h"

#include <algorithm>
#include <deque>
#include <vector>

#include "twins.h"

namespace {

template <int ROWS, int DEPTH, class Sum> void mma(Sum *c, const uint32_t *a, const uint32_t *b) {
    constexpr bool IS_INTEGER = std::is_integral_v<Sum>;
    /* A lane's registers of A go DOWN its rows and ALONG the depth. */
    constexpr int ALONG = DEPTH / (IS_INTEGER ? 16 : 8);
    constexpr int DOWN = ROWS / 8;
    constexpr int TURING_REGISTERS = IS_INTEGER ? 1 : 2;
    if (ALONG * DOWN > TURING_REGISTERS && is_turing())
        emulator::die("Turing has no such tensor core instruction");
    twin::Fragments<Sum> own;
    for (int i = 0; i < ALONG * DOWN; i++) own.a[i] = a[i];
    for (int i = 0; i < ALONG; i++) own.b[i] = b[i];
    for (int i = 0; i < 2 * DOWN; i++) own.c[i] = c[i];
    emulator::warp_collective(&own, [](void *const *lanes) {
        twin::mma<ROWS, DEPTH>((twin::Fragments<Sum> *const *)lanes);
    });
    for (int i = 0; i < 2 * DOWN; i++) c[i] = own.c[i];
}

/* The copies that a thread has in flight. */
struct Copies {
    struct Store {
        uint4 value;
        void *to;
        size_t bytes;
    };
    using Group = std::vector<Store>;
    Group ungrouped;
    std::deque<Group> groups;
} in_flight[emulator::MAX_THREADS];

} // namespace

void mma_m8n8k16(int *c, const uint32_t *a, const uint32_t *b) { mma<8, 16>(c, a, b); }
void mma_m16n8k16(int *c, const uint32_t *a, const uint32_t *b) { mma<16, 16>(c, a, b); }
void mma_m16n8k32(int *c, const uint32_t *a, const uint32_t *b) { mma<16, 32>(c, a, b); }
void mma_m16n8k8(float *c, const uint32_t *a, const uint32_t *b) { mma<16, 8>(c, a, b); }
void mma_m16n8k16(float *c, const uint32_t *a, const uint32_t *b) { mma<16, 16>(c, a, b); }

uint32_t pack_halves(float low, float high) { return twin::pack_halves(low, high); }
float low_half(uint32_t pair) { return twin::low_half(pair); }
uint32_t fma_halves(uint32_t a, uint32_t b, uint32_t c) { return twin::fma_halves(a, b, c); }

uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
    return twin::byte_perm(low, high, selectors);
}

int __float2int_rn(float x) {
    if (x != x) return 0;
    return (int)fmin(fmax(nearbyint(x), INT32_MIN), INT32_MAX);
}

void ldmatrix(uint32_t *m, uint4 row, bool is_transposed) {
    using Lanes = twin::Matrices *const *;
    const auto plain = +[](void *const *lanes) { twin::ldmatrix<false>((Lanes)lanes); };
    const auto transposed = +[](void *const *lanes) { twin::ldmatrix<true>((Lanes)lanes); };
    twin::Matrices own;
    memcpy(own.row, &row, sizeof row);
    emulator::warp_collective(&own, is_transposed ? transposed : plain);
    std::copy_n(own.loaded, 4, m);
}

bool in_any_lane(bool condition) {
    emulator::warp_collective(&condition, [](void *const *lanes) {
        const bool any =
            std::any_of(lanes, lanes + emulator::LANES, [](void *lane) { return *(bool *)lane; });
        for (int i = 0; i < emulator::LANES; i++) *(bool *)lanes[i] = any;
    });
    return condition;
}

void defer_store(void *to, uint4 value, size_t bytes) {
    in_flight[threadIdx.x].ungrouped.push_back({value, to, bytes});
}

void cp_async_commit() {
    Copies &own = in_flight[threadIdx.x];
    own.groups.push_back(std::move(own.ungrouped));
    own.ungrouped.clear();
}

void await_stores(size_t pending_groups) {
    auto &groups = in_flight[threadIdx.x].groups;
    for (; groups.size() > pending_groups; groups.pop_front())
        for (const auto &[value, to, bytes] : groups.front()) memcpy(to, &value, bytes);
}

void emulator::end_copies() {
    Copies &own = in_flight[threadIdx.x];
    const auto is_empty = [](const Copies::Group &group) { return group.empty(); };
    if (!own.ungrouped.empty() || !std::all_of(own.groups.begin(), own.groups.end(), is_empty))
        die("a thread ended with copies in flight");
    own.groups.clear();
}
