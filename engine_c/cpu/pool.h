/* A parallel loop. Each thread has a share of neighbouring tasks, so that it streams through
 * memory, and claims them in ranges that shrink towards the end. Then it helps with the others'
 * shares. So a slow, late or descheduled thread holds up only the range that it has claimed. */
#pragma once

typedef struct pool pool;

/* `worker` is below the thread count, and no two calls running at once share one. */
typedef void range_fn(void *context, int begin, int end, int worker);

pool *pool_create(int threads); /* the caller of pool_for counts as one */
void pool_destroy(pool *p);
void pool_for(pool *p, int count, range_fn *fn, void *context);
