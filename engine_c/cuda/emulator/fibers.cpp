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

constexpr int MOST_THREADS = 1024;
constexpr size_t STACK_BYTES = (256 << 10) + 320; /* uneven, so that stacks share no cache set */

enum State { READY, IN_MEETING, AT_BARRIER, DONE };

struct Fiber {
    void *stack;
    State state;
};

Fiber fibers[MOST_THREADS];
void *host_stack, *shared, *brought[LANES];
void (*meeting)(void *const *);
const std::function<void()> *body;
std::minstd_rand dice;
int votes, verdict;

/* The lanes of the running warp that have yet to take their turn. */
int turns[LANES], turns_left;

/* Straight to the next lane, which halves the switches. */
void pass_on(void **saved) {
    if (!turns_left) return switch_stack(saved, host_stack);
    threadIdx.x = turns[--turns_left];
    switch_stack(saved, fibers[threadIdx.x].stack);
}

void stop(State state) {
    Fiber &own = fibers[threadIdx.x];
    own.state = state;
    pass_on(&own.stack);
}

void start() {
    (*body)();
    stop(DONE);
}

void *fresh_stack(int thread) {
    static char *const STACKS =
        (char *)mmap(nullptr, MOST_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    void **top = (void **)(STACKS + (thread + 1) * STACK_BYTES);
    top[-1] = nullptr;
    top[-2] = (void *)start;
    return top - 8;
}

/* Until none of its lanes can go on without the other warps. */
void run_warp(int warp) {
    Fiber *lanes = fibers + warp * LANES;
    for (;;) {
        const unsigned stride = dice() | 1, offset = dice();
        for (int i = 0; i < LANES; i++) {
            const int lane = (i * stride + offset) % LANES;
            if (lanes[lane].state == READY) turns[turns_left++] = warp * LANES + lane;
        }
        if (turns_left) pass_on(&host_stack);
        const auto met =
            std::count_if(lanes, lanes + LANES, [](Fiber &f) { return f.state == IN_MEETING; });
        if (!met) return;
        if (met < LANES) die("only some lanes of a warp reached a collective instruction");
        meeting(brought);
        meeting = nullptr;
        for (int i = 0; i < LANES; i++) lanes[i].state = READY;
    }
}

std::vector<unsigned> shuffled(unsigned count) {
    std::vector<unsigned> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), dice);
    return order;
}

void run_block(int threads) {
    int warps[MOST_THREADS / LANES], count = threads / LANES;
    std::iota(warps, warps + count, 0);
    for (int i = 0; i < threads; i++) fibers[i] = {fresh_stack(i), READY};
    for (bool waiting = true; waiting;) {
        std::shuffle(warps, warps + count, dice);
        for (int i = 0; i < count; i++) run_warp(warps[i]);
        verdict = votes, votes = 0, waiting = false;
        for (Fiber *f = fibers; f < fibers + threads; f++)
            if (f->state == AT_BARRIER) f->state = READY, waiting = true;
    }
}

} // namespace

void die(const char *why) {
    fprintf(stderr, "emulated GPU: %s\n", why);
    abort();
}

void meet(void *own, void (*work)(void *const *)) {
    if (meeting && meeting != work) die("the lanes of a warp are at different instructions");
    meeting = work;
    brought[threadIdx.x % LANES] = own;
    stop(IN_MEETING);
}

void *shared_memory() { return shared; }

/* Shared memory is exactly as large as was asked, for ASan, and starts as NaNs. */
void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()> &kernel) {
    gridDim = grid, blockDim = block, body = &kernel;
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
    emulator::votes |= vote != 0;
    emulator::stop(emulator::AT_BARRIER);
    return emulator::verdict;
}

uint64_t exchange_bits(uint64_t bits, int reach) {
    struct Offer {
        uint64_t given, taken;
        int reach;
    } own = {bits, 0, reach};
    emulator::meet(&own, [](void *const *lanes) {
        Offer *const *offers = (Offer *const *)lanes;
        for (int i = 0; i < emulator::LANES; i++)
            offers[i]->taken = offers[i ^ offers[i]->reach]->given;
    });
    return own.taken;
}
