/* Runs loops of every size through the thread pool, for TSan to watch. */
#include <stdlib.h>
#include <time.h>

#include "cpu/pool.h"

enum { MOST_ITEMS = 300, MOST_THREADS = 6, LOOPS = 2000 };

/* Plain memory: only the pool's own ordering keeps these accesses apart. */
typedef struct {
    int visits[MOST_ITEMS];
    int by_worker[MOST_THREADS];
} tally;

static void visit(void *context, int begin, int end, int worker) {
    tally *t = context;
    for (int i = begin; i < end; i++) t->visits[i]++;
    t->by_worker[worker] += end - begin;
}

int main(void) {
    int helped = 0;
    for (int threads = 1; threads <= MOST_THREADS; threads++) {
        pool *p = pool_create(threads);
        for (int loop = 0; loop < LOOPS; loop++) {
            tally t = {0};
            int count = rand() % MOST_ITEMS;
            pool_for(p, count, visit, &t);
            for (int i = 0; i < MOST_ITEMS; i++)
                if (t.visits[i] != (i < count)) return 1;
            helped += count - t.by_worker[0];
            /* Around the time at which workers go to sleep. */
            if (loop % 10 == 0) nanosleep(&(struct timespec){0, rand() % 2000000}, NULL);
        }
        pool_destroy(p);
        pool_destroy(pool_create(threads)); /* while its workers are still starting */
    }
    return helped ? 0 : 2;
}
