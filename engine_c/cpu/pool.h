/* A thread pool runs parallel loops, with work stealing. Each thread has a share of neighbouring
 * tasks, so that it streams through memory, and claims them in ranges that shrink towards the end.
 * Then it helps with the others' shares. So a slow, late or descheduled thread holds up only the
 * range that it has claimed. */
#pragma once

typedef struct pool pool;

/* `worker` is below the thread count, and no two calls running at once share one. */
typedef void range_fn(void *context, int begin, int end, int worker);

/* The caller of pool_for counts as one of the threads. */
pool *pool_create(int threads);

/* Returns once all the workers have been joined. */
void pool_destroy(pool *p);

/* Runs `fn` over ranges that cover the tasks 0 to count - 1, and returns when all are done. */
void pool_for(pool *p, int count, range_fn *fn, void *context);
