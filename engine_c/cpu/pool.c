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
    PARTS = 4,       /* a claim is this part of what is left, so a core may be this much slower */
    APART = 128,     /* bytes that keep two fields out of one cache line, or pair of lines */
};

typedef struct {
    _Alignas(8) int begin;
    int end;
} range;

typedef struct {
    char before[APART];
    /* The tasks that nobody has claimed. A thread reads fn and context only after a claim, so it
     * does not matter which loop it thought it had joined. */
    _Atomic range share;
    pool *pool;
    pthread_t thread;
} worker;

struct pool {
    atomic_uint news; /* counts loops, and the closing; sleepers wait on it as a futex */
    range_fn *fn;
    void *context;
    atomic_int sleepers;
    atomic_bool closing;
    int threads, started;
    char before[APART];
    atomic_int unfinished;
    worker workers[]; /* [threads]; the first is the caller */
};

static void relax(void) {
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
    for (range left = atomic_load(&owner->share); left.begin < left.end;) {
        const int size = ceil_div(left.end - left.begin, PARTS);
        range claim = left, rest = left;
        if (owner == &p->workers[index]) claim.end = rest.begin = left.begin + size;
        else claim.begin = rest.end = left.end - size;
        if (!atomic_compare_exchange_weak(&owner->share, &left, rest)) continue;
        p->fn(p->context, claim.begin, claim.end, index);
        done += size;
        left = atomic_load(&owner->share);
    }
    if (done) atomic_fetch_sub(&p->unfinished, done);
}

static void work(pool *p, int index) {
    for (int other = index; other < p->threads; other++) drain(p, &p->workers[other], index);
    for (int other = 0; other < index; other++) drain(p, &p->workers[other], index);
}

static void wait_for_news(pool *p, unsigned seen) {
    for (int spin = 0; spin < SPINS; spin++, relax())
        if (atomic_load(&p->news) != seen) return;
    for (int64_t end = microseconds() + YIELD_US; microseconds() < end; sched_yield())
        if (atomic_load(&p->news) != seen) return;
    atomic_fetch_add(&p->sleepers, 1);
    syscall(SYS_futex, &p->news, FUTEX_WAIT_PRIVATE, seen, NULL);
    atomic_fetch_sub(&p->sleepers, 1);
}

/* A futex, because waking through a mutex or a condition can wait for a descheduled sleeper. */
static void announce(pool *p) {
    atomic_fetch_add(&p->news, 1);
    if (atomic_load(&p->sleepers)) syscall(SYS_futex, &p->news, FUTEX_WAKE_PRIVATE, INT_MAX);
}

static void *worker_main(void *argument) {
    worker *self = argument;
    pool *p = self->pool;
    for (;;) {
        const unsigned seen = atomic_load(&p->news);
        if (atomic_load(&p->closing)) return NULL;
        work(p, (int)(self - p->workers));
        wait_for_news(p, seen);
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
    const int each = count / p->threads, extra = count % p->threads;
    for (int i = 0, begin = 0; i < p->threads; i++) {
        const range share = {begin, begin + each + (i < extra)};
        atomic_store_explicit(&p->workers[i].share, share, memory_order_release);
        begin = share.end;
    }
    announce(p);
    work(p, 0);
    for (int spin = 0; spin < SPINS && atomic_load(&p->unfinished); spin++) relax();
    while (atomic_load(&p->unfinished)) sched_yield();
}

pool *pool_create(int threads) {
    pool *p = new_array(1, sizeof *p + (size_t)threads * sizeof(worker));
    if (!p) return NULL;
    p->threads = threads;

    /* Workers inherit a full mask, so that signals reach a thread that can act on them. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (p->started = 1; p->started < threads; p->started++) {
        worker *w = &p->workers[p->started];
        w->pool = p;
        if (pthread_create(&w->thread, NULL, worker_main, w)) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (p->started == threads) return p;
    fail_with(LB_DEVICE_FAILED, "could start only %d of %d threads", p->started, threads);
    pool_destroy(p);
    return NULL;
}

void pool_destroy(pool *p) {
    atomic_store(&p->closing, true);
    announce(p);
    for (int i = 1; i < p->started; i++) pthread_join(p->workers[i].thread, NULL);
    free(p);
}
