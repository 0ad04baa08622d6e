/* A parallel loop. Threads claim ranges that shrink towards the end, so each streams through
 * memory in long runs, and a slow or descheduled thread holds up only the range that it has. */
#pragma once

typedef struct pool pool;

/* `worker` is below the thread count, and no two calls running at once share one. */
typedef void range_fn(void *context, int begin, int end, int worker);

pool *pool_create(int threads); /* the caller of pool_for counts as one */
void pool_destroy(pool *p);
void pool_for(pool *p, int count, range_fn *fn, void *context);
