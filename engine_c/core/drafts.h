/* What the files that grow and weigh draft trees share. */
#pragma once

#include "core/common.h"
#include "lucebox_drafts.h"

enum {
    LONGEST_MATCH = 24, /* tokens that a lookup compares */
    MAX_MATCHES = 8,    /* the latest occurrences vote on what comes next */
};

/* Acceptance is learned apart for each kind of draft. */
enum {
    CONFIDENCE_BUCKETS = 11, /* of a draft model's own confidence */
    SHORT_MATCH = 4,         /* shorter matches have a bucket each, and longer ones go in fours */
    LENGTH_BUCKETS = SHORT_MATCH + LONGEST_MATCH / SHORT_MATCH + 1,
    VOTE_BUCKETS = 5,

    KIND_TOP_CHOICE = LB_DRAFT_FORCED + 1, /* every likeliest token of a draft model */
    KIND_DRAFTED,                          /* [is the likeliest][confidence] */
    KIND_LOOKED_UP = KIND_DRAFTED + 2 * CONFIDENCE_BUCKETS, /* [is own][length][votes] */
    KIND_COUNT = KIND_LOOKED_UP + 2 * LENGTH_BUCKETS * VOTE_BUCKETS,
};

_Static_assert((int)KIND_COUNT == (int)LB_DRAFT_KINDS, "LB_DRAFT_KINDS must count every kind");

/* The places where the longest suffix of a sequence occurs. */
typedef struct {
    int length, count;
    int ends[MAX_MATCHES]; /* latest first: the position after the suffix */
} matches;

/* Finds the longest suffix of `sequence` in `text`, if that has at least `shortest` tokens. */
matches longest_match(const lb_text *text, const lb_text *sequence, int shortest);

/* Returns LB_NONE past the text's end. */
int token_at(const lb_text *text, int position);

double top_choice_acceptance(lb_drafting *drafting);

/* Fails unless a draft model may add `count` nodes to the tree. */
bool check_room(const lb_tree *tree, int count);

/* Adds a draft model's token, and returns its node. */
int add_drafted(lb_drafting *drafting, lb_tree *tree, int parent, int token, float logprob,
                bool is_likeliest);
