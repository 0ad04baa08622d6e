/* Runs a grid on one core, with a fiber for each thread. Blocks, warps and lanes go in a shuffled
 * order, and each goes as far as it may before the next starts, which is the order that punishes
 * a missing barrier. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

/* Swaps stacks. swapcontext would make a system call each time. */
extern "C" void switch_stack(void **saved, void *next);
asm(".text; .hidden switch_stack; .globl switch_stack; switch_stack:"
    "push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15;"
    "mov %rsp, (%rdi); mov %rsi, %rsp;"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret");

namespace emulator {
namespace {

constexpr size_t STACK_BYTES = (256 << 10) + 320; /* uneven, so that stacks share no cache set */

constexpr int SAVED_REGISTERS = 6; /* that switch_stack pushes */

enum State { READY, AT_COLLECTIVE, AT_BARRIER, DONE };

struct Fiber {
    void *stack;
    State state;
};

Fiber fibers[MAX_THREADS];
void *host_stack;
void *shared;
void *operands[LANES]; /* of the collective instruction that the running warp has reached */
void (*collective)(void *const *);
const std::function<void()> *running_kernel;
std::minstd_rand rng;
bool any_vote;    /* of the threads that have reached the barrier */
bool vote_result; /* of the barrier that was last passed */

/* These lanes of the running warp have yet to take their turn. */
int turns[LANES];
int turns_left;

/* Switches straight to the next lane, not through the host, which halves the switches. */
void switch_to_next_lane(void **saved) {
    if (!turns_left) return switch_stack(saved, host_stack);
    threadIdx.x = turns[--turns_left];
    switch_stack(saved, fibers[threadIdx.x].stack);
}

void suspend(State state) {
    Fiber &own = fibers[threadIdx.x];
    own.state = state;
    switch_to_next_lane(&own.stack);
}

void start() {
    (*running_kernel)();
    end_copies();
    suspend(DONE);
}

/* Returns a stack from which switch_stack returns into the kernel. */
void *fresh_stack(int thread) {
    static char *const STACKS =
        (char *)mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    void **top = (void **)(STACKS + (thread + 1) * STACK_BYTES);
    top[-1] = nullptr;
    top[-2] = (void *)start;
    return top - 2 - SAVED_REGISTERS;
}

/* Runs a warp until none of its lanes can go on without the other warps. */
void run_warp(int warp) {
    Fiber *lanes = fibers + warp * LANES;
    for (;;) {
        const unsigned stride = rng() | 1; /* an odd stride reaches every lane */
        const unsigned offset = rng();
        for (int i = 0; i < LANES; i++) {
            const int lane = (i * stride + offset) % LANES;
            if (lanes[lane].state == READY) turns[turns_left++] = warp * LANES + lane;
        }
        if (turns_left) switch_to_next_lane(&host_stack);
        const auto arrived =
            std::count_if(lanes, lanes + LANES, [](Fiber &f) { return f.state == AT_COLLECTIVE; });
        if (!arrived) return;
        if (arrived < LANES) die("only some lanes of a warp reached a collective instruction");
        collective(operands);
        collective = nullptr;
        for (int i = 0; i < LANES; i++) lanes[i].state = READY;
    }
}

std::vector<unsigned> shuffled(unsigned count) {
    std::vector<unsigned> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), rng);
    return order;
}

void run_block(int threads) {
    int warps[MAX_THREADS / LANES];
    const int count = threads / LANES;
    std::iota(warps, warps + count, 0);
    for (int i = 0; i < threads; i++) fibers[i] = {fresh_stack(i), READY};
    for (bool waiting = true; waiting;) {
        std::shuffle(warps, warps + count, rng);
        for (int i = 0; i < count; i++) run_warp(warps[i]);
        vote_result = any_vote;
        any_vote = false;
        waiting = false;
        for (Fiber *f = fibers; f < fibers + threads; f++) {
            if (f->state != AT_BARRIER) continue;
            f->state = READY;
            waiting = true;
        }
    }
}

} // namespace

void die(const char *why) {
    fprintf(stderr, "emulated GPU: %s\n", why);
    abort();
}

void warp_collective(void *own, void (*work)(void *const *)) {
    if (collective && collective != work) die("the lanes of a warp are at different instructions");
    collective = work;
    operands[threadIdx.x % LANES] = own;
    suspend(AT_COLLECTIVE);
}

void *shared_memory() { return shared; }

/* Shared memory is exactly as large as was asked, for ASan, and starts as NaNs. */
void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()> &kernel) {
    gridDim = grid;
    blockDim = block;
    running_kernel = &kernel;
    if (posix_memalign(&shared, 16, shared_bytes)) die("out of host memory");
    for (const unsigned index : shuffled(grid.x * grid.y * grid.z)) {
        blockIdx = {index % grid.x, index / grid.x % grid.y, index / grid.x / grid.y};
        memset(shared, 0xff, shared_bytes);
        run_block(block.x);
    }
    free(shared);
}

} // namespace emulator

int __syncthreads_or(int vote) {
    if (vote) emulator::any_vote = true;
    emulator::suspend(emulator::AT_BARRIER);
    return emulator::vote_result;
}

uint64_t exchange_bits(uint64_t bits, int lane_mask) {
    struct Shuffle {
        uint64_t sent, received;
        int lane_mask;
    } own = {bits, 0, lane_mask};
    emulator::warp_collective(&own, [](void *const *lanes) {
        Shuffle *const *shuffles = (Shuffle *const *)lanes;
        for (int i = 0; i < emulator::LANES; i++)
            shuffles[i]->received = shuffles[i ^ shuffles[i]->lane_mask]->sent;
    });
    return own.received;
}
