#include "cpu/pool.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "core/common.h"

enum {
    SPINS = 256,     /* covers the gap between two ops */
    YIELD_US = 1000, /* covers the gap between two steps, and lets the HTTP thread have the core */
    CLAIM_DIVISOR = 4, /* a claim takes 1 / this of a share, so a core may be this much slower */
    FALSE_SHARING_BYTES =
        128, /* bytes that keep two fields out of one cache line, or pair of lines */
};

typedef struct {
    _Alignas(8) int begin; /* so that a range is one atomic word */
    int end;
} range;

typedef struct {
    char padding[FALSE_SHARING_BYTES];
    /* These are the tasks that nobody has claimed. A thread reads fn and context only after a
     * claim, so it does not matter which loop it thought it had joined. */
    _Atomic range share;
    pool *pool;
    pthread_t thread;
} worker;

struct pool {
    atomic_uint generation; /* rises with each loop, and on closing; it is the sleepers' futex */
    range_fn *fn;
    void *context;
    atomic_int sleepers;
    atomic_bool closing;
    int threads, started;
    char padding[FALSE_SHARING_BYTES];
    atomic_int unfinished;
    worker workers[]; /* [threads]; the first is the caller */
};

static void cpu_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb"); /* most cores take no time over `yield` */
#endif
}

static int64_t microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

/* The owner claims from the front and helpers from the back, which keeps the owner's run whole. */
static void drain(pool *p, worker *owner, int index) {
    int done = 0;
    for (range unclaimed = atomic_load(&owner->share); unclaimed.begin < unclaimed.end;) {
        const int size = ceil_div(unclaimed.end - unclaimed.begin, CLAIM_DIVISOR);
        range claim = unclaimed;
        range rest = unclaimed;
        if (owner == &p->workers[index]) {
            claim.end = unclaimed.begin + size;
            rest.begin = claim.end;
        } else {
            claim.begin = unclaimed.end - size;
            rest.end = claim.begin;
        }
        if (!atomic_compare_exchange_weak(&owner->share, &unclaimed, rest)) continue;
        p->fn(p->context, claim.begin, claim.end, index);
        done += size;
        unclaimed = atomic_load(&owner->share);
    }
    if (done) atomic_fetch_sub(&p->unfinished, done);
}

/* Runs the worker's own share, and then steals from the others. */
static void work(pool *p, int index) {
    for (int other = index; other < p->threads; other++) drain(p, &p->workers[other], index);
    for (int other = 0; other < index; other++) drain(p, &p->workers[other], index);
}

static void wait_for_next_generation(pool *p, unsigned seen) {
    for (int spin = 0; spin < SPINS; spin++) {
        if (atomic_load(&p->generation) != seen) return;
        cpu_relax();
    }
    const int64_t deadline = microseconds() + YIELD_US;
    while (microseconds() < deadline) {
        if (atomic_load(&p->generation) != seen) return;
        sched_yield();
    }
    atomic_fetch_add(&p->sleepers, 1);
    syscall(SYS_futex, &p->generation, FUTEX_WAIT_PRIVATE, seen, NULL);
    atomic_fetch_sub(&p->sleepers, 1);
}

/* This uses a futex, because waking through a mutex or a condition can wait for a descheduled
 * sleeper. */
static void start_next_generation(pool *p) {
    atomic_fetch_add(&p->generation, 1);
    if (atomic_load(&p->sleepers)) syscall(SYS_futex, &p->generation, FUTEX_WAKE_PRIVATE, INT_MAX);
}

static void *worker_main(void *argument) {
    worker *self = argument;
    pool *p = self->pool;
    for (;;) {
        const unsigned seen = atomic_load(&p->generation);
        if (atomic_load(&p->closing)) return NULL;
        work(p, (int)(self - p->workers));
        wait_for_next_generation(p, seen);
    }
}

void pool_for(pool *p, int count, range_fn *fn, void *context) {
    if (count <= 1 || p->threads == 1) {
        if (count) fn(context, 0, count, 0);
        return;
    }
    p->fn = fn;
    p->context = context;
    atomic_store(&p->unfinished, count);
    const int each = count / p->threads;
    const int extra = count % p->threads;
    int begin = 0;
    for (int i = 0; i < p->threads; i++) {
        const int size = i < extra ? each + 1 : each;
        const range share = {begin, begin + size};
        atomic_store_explicit(&p->workers[i].share, share, memory_order_release);
        begin = share.end;
    }
    start_next_generation(p);
    work(p, 0);
    for (int spin = 0; spin < SPINS && atomic_load(&p->unfinished); spin++) cpu_relax();
    while (atomic_load(&p->unfinished)) sched_yield();
}

pool *pool_create(int threads) {
    pool *p = new_array(1, sizeof *p + (size_t)threads * sizeof(worker));
    if (!p) return NULL;
    p->threads = threads;

    /* Workers inherit a full mask, so that signals reach a thread that can act on them. */
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    for (p->started = 1; p->started < threads; p->started++) {
        worker *w = &p->workers[p->started];
        w->pool = p;
        if (pthread_create(&w->thread, NULL, worker_main, w)) break;
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (p->started == threads) return p;
    fail_with(LB_DEVICE_FAILED, "could start only %d of %d threads", p->started, threads);
    pool_destroy(p);
    return NULL;
}

void pool_destroy(pool *p) {
    atomic_store(&p->closing, true);
    start_next_generation(p);
    for (int i = 1; i < p->started; i++) pthread_join(p->workers[i].thread, NULL);
    free(p);
}
