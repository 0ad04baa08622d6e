/* Runs loops of every size through the thread pool, for ThreadSanitizer to watch. */
#include <stdlib.h>
#include <time.h>

#include "cpu/pool.h"

enum { MAX_ITEMS = 300, MAX_THREADS = 6, LOOPS = 2000, LOOPS_PER_PAUSE = 10 };
/* Pauses of up to this length straddle the moment at which idle workers go to sleep. */
enum { MAX_PAUSE_NS = 2000000 };
enum { WRONG_VISIT_COUNT = 1, NO_WORKER_HELPED = 2 };

/* Nothing here is atomic, so only the pool's own ordering keeps the accesses apart. */
typedef struct {
    int visits[MAX_ITEMS];
    int items_by_worker[MAX_THREADS];
} tally;

static void visit(void *context, int begin, int end, int worker) {
    tally *counts = context;
    for (int i = begin; i < end; i++) counts->visits[i]++;
    counts->items_by_worker[worker] += end - begin;
}

int main(void) {
    int items_by_helpers = 0;
    for (int threads = 1; threads <= MAX_THREADS; threads++) {
        pool *workers = pool_create(threads);
        for (int loop = 0; loop < LOOPS; loop++) {
            tally counts = {0};
            const int items = rand() % MAX_ITEMS;
            pool_for(workers, items, visit, &counts);
            for (int i = 0; i < MAX_ITEMS; i++) {
                const int expected = i < items ? 1 : 0;
                if (counts.visits[i] != expected) return WRONG_VISIT_COUNT;
            }
            /* Worker 0 is the calling thread. */
            items_by_helpers += items - counts.items_by_worker[0];
            if (loop % LOOPS_PER_PAUSE == 0)
                nanosleep(&(struct timespec){.tv_nsec = rand() % MAX_PAUSE_NS}, NULL);
        }
        pool_destroy(workers);
        /* This pool is destroyed while its workers are still starting. */
        pool_destroy(pool_create(threads));
    }
    return items_by_helpers ? 0 : NO_WORKER_HELPED;
}
