/* Runs loops on the thread pool, some with a worker held back, and prints counts for test_pool.py.
 *
 *     pool_probe SCENARIO THREADS TASKS */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* The pool's threads start through this, so that a scenario can make them late. */
static int start_when_allowed(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
#define pthread_create start_when_allowed
#include "cpu/pool.c"
#undef pthread_create

enum { MAX_TASKS = 1 << 16 };

static atomic_bool allowed;
static atomic_int arrived, claimed;
static int threads, tasks;
static int run_counts[MAX_TASKS],
    owners[MAX_TASKS]; /* not atomic: the pool must order all access to these */

static void *late_main(void *argument) {
    while (!atomic_load(&allowed)) usleep(100);
    return worker_main(argument);
}

static int start_when_allowed(pthread_t *thread, const pthread_attr_t *attributes,
                              void *(*body)(void *), void *argument) {
    (void)body;
    return pthread_create(thread, attributes, late_main, argument);
}

static void run_tasks(void *context, int begin, int end, int worker) {
    (void)context;
    for (int task = begin; task < end; task++) {
        run_counts[task]++;
        owners[task] = worker;
    }
    atomic_fetch_add(&claimed, end - begin);
}

/* All threads take one range. Then the last stands still until nothing is left to claim. */
static void run_with_one_stalled(void *context, int begin, int end, int worker) {
    static _Thread_local bool has_arrived;
    run_tasks(context, begin, end, worker);
    if (!has_arrived) atomic_fetch_add(&arrived, 1);
    has_arrived = true;
    while (atomic_load(&arrived) < threads) usleep(100);
    while (worker == threads - 1 && atomic_load(&claimed) < tasks) usleep(100);
}

/* No thread claims again until all have claimed, as on equal cores. The shares must be equal. */
static void run_in_step(void *barrier, int begin, int end, int worker) {
    run_tasks(NULL, begin, end, worker);
    pthread_barrier_wait(barrier);
}

static void wait_until_asleep(pool *p) {
    while (atomic_load(&p->sleepers) < threads - 1) usleep(100);
}

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    const char *scenario = argv[1];
    threads = atoi(argv[2]);
    tasks = atoi(argv[3]);
    atomic_store(&allowed, strcmp(scenario, "late") != 0);
    pool *p = pool_create(threads);

    if (!strcmp(scenario, "late")) pool_for(p, tasks, run_tasks, NULL);
    if (!strcmp(scenario, "every-length"))
        for (int length = 0; length <= tasks; length++) pool_for(p, length, run_tasks, NULL);
    if (!strcmp(scenario, "stalled")) {
        wait_until_asleep(p);
        pool_for(p, tasks, run_with_one_stalled, NULL);
    }
    if (!strcmp(scenario, "in-step")) {
        pthread_barrier_t barrier;
        pthread_barrier_init(&barrier, NULL, (unsigned)threads);
        wait_until_asleep(p);
        pool_for(p, tasks, run_in_step, &barrier);
    }

    for (int task = 0; task < tasks; task++) printf("%d %d\n", run_counts[task], owners[task]);
    atomic_store(&allowed, true);
    pool_destroy(p);
    return 0;
}
