/* Draft trees, which lie on the host. What lucebox.h says of failures and of cffi holds here too.
 */
#ifndef LUCEBOX_DRAFTS_H
#define LUCEBOX_DRAFTS_H

#include "lucebox.h"

#pragma GCC visibility push(default)

enum {
    LB_ROOT = 0, /* the node of a sequence's last token */
    LB_MAX_NODES = 1024,
    LB_DRAFT_FORCED = 0, /* the kind of a token that the caller expects to force */
    LB_DRAFT_KINDS = 134,
    LB_MAX_BACKERS = 4 /* kinds that one draft is of */
};

/* A text is an index of tokens, in which LB_NONE ends a reply. If `window` is above 0, only that
 * many of the latest can be found. */
typedef struct lb_text lb_text;

lb_text *lb_text_create(int32_t window);
void lb_text_destroy(lb_text *text);
bool lb_text_append(lb_text *text, const int32_t *tokens, int32_t count);

/* How often drafts of a kind were right, given that all the drafts before them were. */
typedef struct {
    double value;
    int32_t trials; /* 0 until a draft of the kind is made */
} lb_rate;

/* What all trees share. The caller zeroes it, and sets the first four fields. */
typedef struct {
    const double *costs; /* [max_rows + 1] of a step by its rows, in steps of one row */
    int32_t max_rows;
    int32_t budget; /* the most drafts of one tree that a step verifies */
    int32_t vocabulary;
    int32_t chosen; /* the drafts of all trees that lb_choose_drafts has last chosen */
    lb_rate rates[LB_DRAFT_KINDS];
} lb_drafting;

typedef struct {
    int32_t token, parent, depth;
    int32_t kind_count, kinds[LB_MAX_BACKERS]; /* whose rates learn from its outcome */
    double probability;                        /* that it and all its ancestors are accepted */
} lb_draft;

/* The caller zeroes a tree and gives it an empty text. From then on, it only reads the fields. */
typedef struct {
    lb_text *text; /* its sequence's tokens */
    int32_t count;
    int32_t room; /* the depth that its sequence has pages for */
    int32_t tip;  /* the end of a draft model's likeliest path */
    int32_t chosen, chosen_nodes[LB_MAX_DRAFTS];
    lb_draft nodes[LB_MAX_NODES]; /* parents come before their children */
} lb_tree;

/* Learns from a sequence's new tokens which drafts were right, and starts a tree at the last.
 * Unless `history` is NULL, it drafts what followed the sequence's longest suffix, there or in the
 * sequence itself. */
bool lb_tree_plant(lb_drafting *drafting, lb_tree *tree, const int32_t *tokens, int32_t count,
                   int32_t room, const lb_text *history);

/* Returns the draft's node, or LB_ROOT on failure. If `kind` is LB_NONE, `prior` is final. */
int32_t lb_tree_add(lb_drafting *drafting, lb_tree *tree, int32_t parent, int32_t token,
                    int32_t kind, double prior);

/* Adds a draft model's tokens, which lie `stride` apart, at the tip. Here and in a block, one that
 * is outside the vocabulary becomes token 0, with no confidence. */
bool lb_tree_add_chain(lb_drafting *drafting, lb_tree *tree, const lb_sampled_token *tokens,
                       int32_t count, int32_t stride);

/* What a draft model expects at each of the positions after a root, in one of two forms. It ends
 * where that is not finite. */
typedef struct {
    const lb_sampled_token *tokens; /* [positions], each with its alternatives; or NULL */
    const float *vectors;           /* [positions] outputs of LB_PAIR_SCORES */
    int32_t k;                      /* candidates in a vector */
    int32_t positions;
    bool branches; /* the likeliest paths off the chain fill what is left of the budget */
} lb_block;

/* Writes the draft rows that a block is drafted from, starting at `first`: a chain of the root and
 * then `masks` mask tokens, which have outputs. */
void lb_block_rows(lb_row *rows, int32_t first, int32_t root, int32_t mask, int32_t masks,
                   int32_t position, int32_t sequence);

bool lb_tree_add_block(lb_drafting *drafting, lb_tree *tree, const lb_block *block);

/* A draft model's pass. The last two fields are what lb_weigh_pass finds. */
typedef struct {
    double cost, spent; /* of one pass, and of those that this step has had */
    int32_t tokens;     /* that it drafts along the likeliest path */
    int32_t room;       /* it drafts only for the trees that have this much */
    int32_t most;       /* passes that may run with one wait */
    int32_t paying;     /* passes, of those, that are expected to pay */
    bool is_needless;   /* the trees promise more tokens than an endless chain would */
} lb_draft_pass;

/* These are given the trees of a step that has `plain_rows` besides its drafts. */
bool lb_weigh_pass(lb_drafting *drafting, lb_tree *const *trees, int32_t count, int32_t plain_rows,
                   lb_draft_pass *pass);
bool lb_choose_drafts(lb_drafting *drafting, lb_tree *const *trees, int32_t count,
                      int32_t plain_rows);

/* Writes a row for each chosen draft after `root_row`, which is that of the tree's root. */
void lb_tree_rows(const lb_tree *tree, lb_row *rows, int32_t root_row);

#pragma GCC visibility pop

#endif
