/* DDTree: turns a drafted block into a tree, with its chain and then its likeliest branches. */
#include "core/drafts.h"

typedef struct {
    int token;
    float logprob;
    int candidate; /* its index among the position's candidates */
} choice;

typedef struct {
    int count;
    choice ranked[LB_MAX_TOP]; /* likeliest first */
} choices;

/* A child that may be added: one of the choices after a node. */
typedef struct {
    int parent;
    int parent_candidate;
    float parent_logprob; /* of the path to the parent */
    int rank;
    choice child;
} branch;

/* Each node that is added offers two branches, and uses up one. */
typedef struct {
    lb_drafting *drafting;
    lb_tree *tree;
    const lb_block *block;
    branch offered[LB_MAX_DRAFTS + 2];
    int offered_count;
} growth;

/* DFlash's choices at a position are the same whatever token comes before it. */
static choices independent_choices(const lb_sampled_token *sampled) {
    choices found = {.count = sampled->token == LB_NONE ? 0 : sampled->top_count};
    for (int i = 0; i < found.count; i++)
        found.ranked[i] = (choice){sampled->top_tokens[i], sampled->top_logprobs[i], i};
    return found;
}

/* DFlash2's depend on which candidate was taken at the position before. */
static choices linked_choices(const float *vector, int k, int predecessor) {
    const float *scores = vector + k + predecessor * k;
    float best = -INFINITY;
    float sum = 0;
    for (int i = 0; i < k; i++) best = fmaxf(best, scores[i]);
    for (int i = 0; i < k; i++) sum += expf(scores[i] - best);
    const float normaliser = best + logf(sum);

    choices found = {.count = k};
    for (int i = 0; i < k; i++) {
        const choice next = {(int)vector[i], scores[i] - normaliser, i};
        int rank = i;
        for (; rank > 0 && found.ranked[rank - 1].logprob < next.logprob; rank--)
            found.ranked[rank] = found.ranked[rank - 1];
        found.ranked[rank] = next;
    }
    return found;
}

/* Returns the positions before the first whose vector is not finite. */
static int finite_positions(const lb_block *block) {
    const int width = block->k + block->k * block->k;
    for (int i = 0; i < block->positions * width; i++)
        if (!isfinite(block->vectors[i])) return i / width;
    return block->positions;
}

/* Offers the choice at the branch's rank, if the block has one. */
static void offer(growth *g, branch b) {
    const lb_block *block = g->block;
    const int depth = g->tree->nodes[b.parent].depth;
    if (depth >= block->positions) return;
    const int width = block->k + block->k * block->k;
    const choices found = block->tokens ? independent_choices(&block->tokens[depth])
                                        : linked_choices(block->vectors + depth * width, block->k,
                                                         b.parent_candidate);
    if (b.rank >= found.count) return;
    b.child = found.ranked[b.rank];
    g->offered[g->offered_count++] = b;
}

/* Adds an offered child, and returns it. Its next sibling is offered, and last its first child. */
static int take(growth *g, int index) {
    branch b = g->offered[index];
    g->offered[index] = g->offered[--g->offered_count];
    const int node =
        add_drafted(g->drafting, g->tree, b.parent, b.child.token, b.child.logprob, b.rank == 0);
    const branch below = {.parent = node,
                          .parent_candidate = b.child.candidate,
                          .parent_logprob = b.parent_logprob + b.child.logprob};
    b.rank++;
    offer(g, b);
    offer(g, below);
    return node;
}

static float path_logprob(const branch *b) { return b->parent_logprob + b->child.logprob; }

static int likeliest_offer(const growth *g) {
    int best = 0;
    for (int i = 1; i < g->offered_count; i++)
        if (path_logprob(&g->offered[i]) > path_logprob(&g->offered[best])) best = i;
    return best;
}

static bool chain_goes_on(const growth *g) {
    return g->offered_count && g->offered[g->offered_count - 1].parent == g->tree->tip;
}

void lb_block_rows(lb_row *rows, int32_t first, int32_t root, int32_t mask, int32_t masks,
                   int32_t position, int32_t sequence) {
    for (int i = 0; i <= masks; i++)
        rows[first + i] = (lb_row){.token = i ? mask : root,
                                   .position = position + i,
                                   .sequence = sequence,
                                   .parent = i ? first + i - 1 : LB_NONE,
                                   .flags = i ? LB_ROW_DRAFT | LB_ROW_OUTPUT : LB_ROW_DRAFT,
                                   .forced = LB_NONE,
                                   .input = LB_NONE};
}

bool lb_tree_add_block(lb_drafting *drafting, lb_tree *tree, const lb_block *drafted) {
    const int budget = imin(drafting->budget, LB_MAX_DRAFTS);
    if (!check_room(tree, budget)) return false;
    REQUIRE(drafted->tokens || (drafted->vectors && drafted->k >= 1 && drafted->k <= LB_MAX_TOP),
            "a block needs tokens, or vectors of 1 to %d candidates", LB_MAX_TOP);
    lb_block block = *drafted;
    if (!block.tokens) block.positions = finite_positions(&block);
    growth g = {.drafting = drafting, .tree = tree, .block = &block};

    int added = 0;
    tree->tip = LB_ROOT;
    offer(&g, (branch){.parent = LB_ROOT});
    for (; added < budget && chain_goes_on(&g); added++) tree->tip = take(&g, g.offered_count - 1);
    for (; added < budget && block.branches && g.offered_count; added++)
        take(&g, likeliest_offer(&g));
    return true;
}
