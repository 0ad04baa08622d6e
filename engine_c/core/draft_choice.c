/* Decides what is worth drafting and verifying: whatever gives the most tokens a second. Costs are
 * in steps of one row. */
#include "core/drafts.h"

/* Each draft costs this much extra, so that in doubt a request decodes plainly. */
static const double ROW_TOLL = 0.02;
/* A draft needs this chance if other requests pay for its row, and gain nothing. */
static const double LEAST_SHARED_PROBABILITY = 0.35;
/* This keeps the expected length of a chain finite as acceptance nears 1. */
static const double CHAIN_DAMPING = 0.02;

typedef struct {
    double probability;
    lb_tree *tree;
    int node;
} candidate;

/* The likeliest drafts, in order. That puts parents before their children. */
typedef struct {
    int count, limit;
    candidate best[LB_MAX_DRAFTS];
} ranking;

typedef struct {
    int drafts;
    double tokens, cost;
} outlook;

static void rank(ranking *r, candidate next) {
    int at = r->count;
    for (; at > 0 && r->best[at - 1].probability < next.probability; at--)
        if (at < r->limit) r->best[at] = r->best[at - 1];
    if (at < r->limit) r->best[at] = next;
    r->count = imin(r->count + 1, r->limit);
}

static double least_probability(int plain_rows) {
    return plain_rows > 1 ? LEAST_SHARED_PROBABILITY : 0;
}

static ranking candidates(const lb_drafting *drafting, lb_tree *const *trees, int count,
                          int plain_rows) {
    ranking all = {.limit = imin(LB_MAX_DRAFTS, drafting->max_rows - plain_rows)};
    for (int i = 0; i < count; i++) {
        ranking own = {.limit = imin(LB_MAX_DRAFTS, drafting->budget)};
        for (int node = LB_ROOT + 1; node < trees[i]->count; node++) {
            const double probability = trees[i]->nodes[node].probability;
            if (probability >= least_probability(plain_rows))
                rank(&own, (candidate){probability, trees[i], node});
        }
        for (int j = 0; j < own.count; j++) rank(&all, own.best[j]);
    }
    return all;
}

static bool is_faster(outlook a, outlook b) { return a.tokens * b.cost > b.tokens * a.cost; }

/* Finds how many of the likeliest drafts give the most tokens for their cost. */
static outlook best_outlook(const lb_drafting *drafting, const ranking *r, int plain_rows,
                            double spent) {
    outlook best = {0, plain_rows, drafting->costs[plain_rows] + spent};
    outlook next = best;
    while (next.drafts < r->count) {
        next.tokens += r->best[next.drafts++].probability;
        next.cost = drafting->costs[plain_rows + next.drafts] + ROW_TOLL * next.drafts + spent;
        if (is_faster(next, best)) best = next;
    }
    return best;
}

static bool check_step(const lb_drafting *drafting, int count, int plain_rows) {
    REQUIRE(plain_rows >= imax(1, count) && plain_rows <= drafting->max_rows,
            "a step of at most %d rows cannot have %d plain ones and %d trees", drafting->max_rows,
            plain_rows, count);
    return true;
}

bool lb_choose_drafts(lb_drafting *drafting, lb_tree *const *trees, int32_t count,
                      int32_t plain_rows) {
    if (!check_step(drafting, count, plain_rows)) return false;
    const ranking r = candidates(drafting, trees, count, plain_rows);
    drafting->chosen = best_outlook(drafting, &r, plain_rows, 0).drafts;
    for (int i = 0; i < count; i++) trees[i]->chosen = 0;
    for (int i = 0; i < drafting->chosen; i++) {
        lb_tree *tree = r.best[i].tree;
        tree->chosen_nodes[tree->chosen++] = r.best[i].node;
    }
    return true;
}

void lb_tree_rows(const lb_tree *tree, lb_row *rows, int32_t root_row) {
    int row_of[LB_MAX_NODES];
    row_of[LB_ROOT] = root_row;
    for (int i = 0; i < tree->chosen; i++) {
        const int node = tree->chosen_nodes[i];
        const lb_draft *draft = &tree->nodes[node];
        row_of[node] = root_row + 1 + i;
        rows[row_of[node]] = (lb_row){.token = draft->token,
                                      .position = rows[root_row].position + draft->depth,
                                      .sequence = rows[root_row].sequence,
                                      .parent = row_of[draft->parent],
                                      .flags = LB_ROW_OUTPUT | LB_ROW_DRAFT,
                                      .forced = LB_NONE,
                                      .input = LB_NONE};
    }
}

/* Lengthens the chains for as long as a pass and its rows raise the expected rate. */
static int chain_length(const lb_drafting *drafting, const lb_draft_pass *pass, outlook best,
                        double acceptance, int chains, int plain_rows) {
    const int max_drafts = imin(LB_MAX_DRAFTS, drafting->max_rows - plain_rows);
    const double *costs = drafting->costs + plain_rows;
    int length = 1;
    for (; length < imin(pass->most, drafting->budget); length++) {
        const double probability = pow(acceptance, length + 1);
        outlook next = {best.drafts + chains, best.tokens + chains * probability, best.cost};
        if (next.drafts > max_drafts || probability < least_probability(plain_rows)) break;
        next.cost += pass->cost + costs[next.drafts] - costs[best.drafts] + ROW_TOLL * chains;
        if (!is_faster(next, best)) break;
        best = next;
    }
    return length;
}

bool lb_weigh_pass(lb_drafting *drafting, lb_tree *const *trees, int32_t count, int32_t plain_rows,
                   lb_draft_pass *pass) {
    if (!check_step(drafting, count, plain_rows)) return false;
    const double acceptance = top_choice_acceptance(drafting);
    const ranking present = candidates(drafting, trees, count, plain_rows);
    ranking expected = present;
    double promised = 0;
    int chains = 0;
    for (int i = 0; i < count; i++) {
        const lb_tree *tree = trees[i];
        const lb_draft *tip = &tree->nodes[tree->tip];
        if (tree->room < pass->room || tip->depth >= drafting->budget) continue;
        chains++;
        for (int node = LB_ROOT + 1; node < tree->count; node++)
            promised += tree->nodes[node].probability;
        double probability = tip->probability;
        for (int depth = 0; depth < pass->tokens; depth++) {
            probability *= acceptance;
            rank(&expected, (candidate){.probability = probability});
        }
    }
    const double endless_chain = acceptance / (1 + CHAIN_DAMPING - acceptance);
    pass->is_needless = !chains || promised > chains * endless_chain;

    const outlook with = best_outlook(drafting, &expected, plain_rows, pass->spent + pass->cost);
    const outlook without = best_outlook(drafting, &present, plain_rows, pass->spent);
    pass->paying = 0;
    if (is_faster(with, without))
        pass->paying = chain_length(drafting, pass, with, acceptance, chains, plain_rows);
    return true;
}
