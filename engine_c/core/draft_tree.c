/* Grows a tree of drafts, and learns how often each kind of draft is right. */
#include "core/drafts.h"

enum {
    PRIOR_TRIALS = 4,     /* a prior counts as much as this many outcomes */
    MAX_TRIALS = 100,     /* older outcomes fade, so that a rate follows the traffic */
    EVEN_ODDS_LENGTH = 3, /* a match of this length is first taken to be right half of the time */
};

static const double MAX_ACCEPTANCE = 0.999;  /* keeps a child less likely than its parent */
static const double LEAST_PROBABILITY = 0.1; /* for a looked-up draft to be continued */
static const double TOP_CHOICE_PRIOR = 0.7;

_Static_assert(LB_MAX_NODES > MAX_MATCHES * LB_MAX_DRAFTS, "a lookup must fit in a new tree");

/* Rates ---------------------------------------------------------------------------------------- */

static double rate_of(lb_drafting *drafting, int kind, double prior) {
    lb_rate *rate = &drafting->rates[kind];
    if (!rate->trials) *rate = (lb_rate){prior, PRIOR_TRIALS};
    return rate->value;
}

double top_choice_acceptance(lb_drafting *drafting) {
    return rate_of(drafting, KIND_TOP_CHOICE, TOP_CHOICE_PRIOR);
}

static void learn_outcome(lb_drafting *drafting, const lb_draft *draft, bool was_right) {
    for (int i = 0; i < draft->kind_count; i++) {
        lb_rate *rate = &drafting->rates[draft->kinds[i]];
        if (rate->trials < MAX_TRIALS) rate->trials++;
        rate->value += ((was_right ? 1 : 0) - rate->value) / rate->trials;
    }
}

/* Even a draft that was too poor to verify shows, for nothing, whether it was right. */
static void learn(lb_drafting *drafting, const lb_tree *tree, const int32_t *tokens, int count) {
    int parent = LB_ROOT;
    for (int depth = 0; depth < count && parent != LB_NONE; depth++) {
        int right = LB_NONE;
        for (int node = parent + 1; node < tree->count; node++) {
            const lb_draft *draft = &tree->nodes[node];
            if (draft->parent != parent) continue;
            if (draft->token == tokens[depth]) right = node;
            learn_outcome(drafting, draft, right == node);
        }
        parent = right;
    }
}

/* Nodes ---------------------------------------------------------------------------------------- */

static void add_kind(lb_draft *draft, int kind) {
    if (kind != LB_NONE && draft->kind_count < LB_MAX_BACKERS)
        draft->kinds[draft->kind_count++] = kind;
}

/* Adds a child, or backs the one that another drafter has added for this token. */
static int add_child(lb_drafting *drafting, lb_tree *tree, int parent, int token, int kind,
                     double prior) {
    lb_draft *nodes = tree->nodes;
    int node = parent + 1;
    while (node < tree->count && (nodes[node].parent != parent || nodes[node].token != token))
        node++;
    if (node == tree->count)
        nodes[tree->count++] =
            (lb_draft){.token = token, .parent = parent, .depth = nodes[parent].depth + 1};
    const double acceptance = kind == LB_NONE ? prior : rate_of(drafting, kind, prior);
    const double probability = nodes[parent].probability * fmin(acceptance, MAX_ACCEPTANCE);
    nodes[node].probability = fmax(nodes[node].probability, probability);
    add_kind(&nodes[node], kind);
    return node;
}

bool check_room(const lb_tree *tree, int count) {
    REQUIRE(tree->count, "the tree has no root");
    REQUIRE(in_range(count, LB_MAX_NODES - tree->count + 1),
            "a tree of %d nodes has no room for %d more", tree->count, count);
    return true;
}

int32_t lb_tree_add(lb_drafting *drafting, lb_tree *tree, int32_t parent, int32_t token,
                    int32_t kind, double prior) {
    if (!check_room(tree, 1)) return LB_ROOT;
    REQUIRE(in_range(parent, tree->count), "the tree has no node %d", parent);
    REQUIRE(kind == LB_NONE || kind == LB_DRAFT_FORCED, "unknown kind of draft %d", kind);
    return add_child(drafting, tree, parent, token, kind, prior);
}

/* Draft models --------------------------------------------------------------------------------- */

int add_drafted(lb_drafting *drafting, lb_tree *tree, int parent, int token, float logprob,
                bool is_likeliest) {
    if (!in_range(token, drafting->vocabulary)) {
        token = 0;
        logprob = -INFINITY;
    }
    const double confidence = isnan(logprob) ? 0 : fmin(1, exp(logprob));
    /* The root makes the buckets finer where confidence is low. */
    const int bucket = (int)lrint((CONFIDENCE_BUCKETS - 1) * sqrt(confidence));
    const int kind = KIND_DRAFTED + (is_likeliest ? CONFIDENCE_BUCKETS : 0) + bucket;
    const int node = add_child(drafting, tree, parent, token, kind, confidence);
    if (is_likeliest) {
        top_choice_acceptance(drafting); /* A kind must have its prior before it learns. */
        add_kind(&tree->nodes[node], KIND_TOP_CHOICE);
    }
    return node;
}

bool lb_tree_add_chain(lb_drafting *drafting, lb_tree *tree, const lb_sampled_token *tokens,
                       int32_t count, int32_t stride) {
    if (!check_room(tree, count)) return false;
    for (int i = 0; i < count; i++, tokens += stride)
        tree->tip = add_drafted(drafting, tree, tree->tip, tokens->token, tokens->logprob, true);
    return true;
}

/* Lookup --------------------------------------------------------------------------------------- */

/* Returns the first occurrence that goes on with `token`, or LB_NONE. */
static int first_vote_for(const lb_text *text, const matches *voters, int token) {
    for (int i = 0; i < voters->count; i++)
        if (token_at(text, voters->ends[i]) == token) return i;
    return LB_NONE;
}

/* The occurrences that match up to `parent` vote on its children. */
static void add_votes(lb_drafting *drafting, lb_tree *tree, int parent, const lb_text *text,
                      const matches *voters) {
    if (tree->nodes[parent].depth >= imin(tree->room, drafting->budget)) return;
    const int length = voters->length;
    const int length_bucket = imin(length, SHORT_MATCH) + imin(length, LONGEST_MATCH) / SHORT_MATCH;
    const int match_kind = (text == tree->text ? LENGTH_BUCKETS : 0) + length_bucket;
    for (int first = 0; first < voters->count; first++) {
        const int token = token_at(text, voters->ends[first]);
        if (token == LB_NONE || first_vote_for(text, voters, token) != first) continue;
        matches backers = {.length = length + 1};
        for (int i = first; i < voters->count; i++)
            if (token_at(text, voters->ends[i]) == token)
                backers.ends[backers.count++] = voters->ends[i] + 1;

        const double votes = (double)backers.count / voters->count;
        const int vote_bucket = (int)lrint((VOTE_BUCKETS - 1) * votes);
        const int kind = KIND_LOOKED_UP + match_kind * VOTE_BUCKETS + vote_bucket;
        const double prior = votes * length / (length + EVEN_ODDS_LENGTH);
        const int child = add_child(drafting, tree, parent, token, kind, prior);
        if (tree->nodes[child].probability >= LEAST_PROBABILITY)
            add_votes(drafting, tree, child, text, &backers);
    }
}

bool lb_tree_plant(lb_drafting *drafting, lb_tree *tree, const int32_t *tokens, int32_t count,
                   int32_t room, const lb_text *history) {
    REQUIRE(count > 0 || tree->count, "a tree needs a token for its root");
    REQUIRE(in_range(drafting->budget, LB_MAX_DRAFTS + 1), "a budget must be 0 to %d drafts",
            LB_MAX_DRAFTS);
    if (!lb_text_append(tree->text, tokens, count)) return false;
    learn(drafting, tree, tokens, count);
    const int root = count ? tokens[count - 1] : tree->nodes[LB_ROOT].token;
    tree->nodes[LB_ROOT] = (lb_draft){.token = root, .parent = LB_NONE, .probability = 1};
    tree->count = 1;
    tree->chosen = 0;
    tree->tip = LB_ROOT;
    tree->room = room;
    if (!history) return true;

    const matches own = longest_match(tree->text, tree->text, 1);
    const matches earlier = longest_match(history, tree->text, own.length + 1);
    if (earlier.count) add_votes(drafting, tree, LB_ROOT, history, &earlier);
    else add_votes(drafting, tree, LB_ROOT, tree->text, &own);
    return true;
}
