/* Suffix lookup. A text's grams, or runs of tokens, are kept in hash chains, latest first, so that
 * a search reads a few of its places and not all. */
#include <stdlib.h>

#include "core/drafts.h"

enum {
    GRAM_KINDS = 4,
    MAX_VISITS = 256, /* of one chain, which bounds the time of a search in repetitive text */
    LEAST_CAPACITY = 1024,
    MAX_TEXT = 1 << 26,
};

/* The longest finds a long match where short grams are too common to visit, as in a table. */
static const int GRAM_LENGTHS[GRAM_KINDS] = {1, 2, 4, 12};

/* A gram is known by its end, the position after its last token. So 0 stands for none. */
typedef struct {
    int32_t by_kind[GRAM_KINDS];
} gram_ends;

struct lb_text {
    int32_t *tokens;    /* [capacity] */
    gram_ends *latest;  /* [capacity], by hash */
    gram_ends *earlier; /* [capacity], by end: the gram before it in its chain */
    int count, capacity;
    int window;
};

static int bucket_of(const lb_text *text, const int32_t *end, int length) {
    const uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    uint64_t hash = 0;
    for (int i = 1; i <= length; i++) hash = (hash + (uint32_t)end[-i] + 1) * golden_ratio;
    return (int)(hash >> 32) & (text->capacity - 1);
}

/* A gram enters its chain with the token after it, so every match has a continuation. */
static void add_tokens(lb_text *text, const int32_t *tokens, int count) {
    for (int i = 0; i < count; i++) {
        const int end = text->count++;
        text->tokens[end] = tokens[i];
        for (int kind = 0; kind < GRAM_KINDS && GRAM_LENGTHS[kind] <= end; kind++) {
            gram_ends *latest =
                &text->latest[bucket_of(text, text->tokens + end, GRAM_LENGTHS[kind])];
            text->earlier[end].by_kind[kind] = latest->by_kind[kind];
            latest->by_kind[kind] = end;
        }
    }
}

static int window_start(const lb_text *text) {
    return text->window ? imax(0, text->count - text->window) : 0;
}

static void free_arrays(const lb_text *text) {
    free(text->tokens);
    free(text->latest);
    free(text->earlier);
}

/* Indexes what is in the window anew, with room for `extra` tokens and a quarter more. */
static bool make_room(lb_text *text, int extra) {
    const int start = window_start(text);
    const int kept = text->count - start;
    REQUIRE(extra <= MAX_TEXT - kept, "a text has at most %d tokens", MAX_TEXT);
    lb_text larger = {.capacity = LEAST_CAPACITY, .window = text->window};
    while (larger.capacity < (kept + extra) * 5 / 4) larger.capacity *= 2;
    larger.tokens = new_array((size_t)larger.capacity, sizeof *larger.tokens);
    larger.latest = new_array((size_t)larger.capacity, sizeof *larger.latest);
    larger.earlier = new_array((size_t)larger.capacity, sizeof *larger.earlier);
    if (!larger.tokens || !larger.latest || !larger.earlier) {
        free_arrays(&larger);
        return false;
    }
    if (kept) add_tokens(&larger, text->tokens + start, kept);
    free_arrays(text);
    *text = larger;
    return true;
}

lb_text *lb_text_create(int32_t window) {
    lb_text *text = new_array(1, sizeof *text);
    if (text) text->window = imax(0, window);
    return text;
}

void lb_text_destroy(lb_text *text) {
    if (text) free_arrays(text);
    free(text);
}

bool lb_text_append(lb_text *text, const int32_t *tokens, int32_t count) {
    REQUIRE(count >= 0, "a text cannot grow by %d tokens", count);
    if (count > text->capacity - text->count && !make_room(text, count)) return false;
    add_tokens(text, tokens, count);
    return true;
}

static int common_suffix(const int32_t *end, const int32_t *other_end, int limit) {
    int length = 0;
    while (length < limit && end[-length - 1] == other_end[-length - 1]) length++;
    return length;
}

/* Walks the chain of the suffix's last gram of a kind, for matches of up to `longest` tokens. */
static matches walk_chain(const lb_text *text, const int32_t *suffix_end, int kind, int longest) {
    matches found = {.length = GRAM_LENGTHS[kind]};
    const int start = window_start(text);
    int end = text->latest[bucket_of(text, suffix_end, GRAM_LENGTHS[kind])].by_kind[kind];
    for (int visits = 0; end > start && visits < MAX_VISITS; visits++) {
        const int common =
            common_suffix(text->tokens + end, suffix_end, imin(longest, end - start));
        if (common > found.length) found = (matches){.length = common};
        if (common == found.length && found.count < MAX_MATCHES) found.ends[found.count++] = end;
        if (found.length == longest && found.count == MAX_MATCHES) break;
        end = text->earlier[end].by_kind[kind];
    }
    return found;
}

matches longest_match(const lb_text *text, const lb_text *sequence, int shortest) {
    const int32_t *suffix_end = sequence->tokens + sequence->count;
    int longest = text->count ? imin(LONGEST_MATCH, sequence->count) : 0;
    for (int kind = GRAM_KINDS - 1; kind >= 0 && longest >= shortest; kind--) {
        if (GRAM_LENGTHS[kind] > longest) continue;
        const matches found = walk_chain(text, suffix_end, kind, longest);
        if (found.count && found.length >= shortest) return found;
        longest = GRAM_LENGTHS[kind] - 1;
    }
    return (matches){0};
}

/* A negative token stands for a row of an image, which cannot be drafted. */
int token_at(const lb_text *text, int position) {
    return position < text->count ? imax(text->tokens[position], LB_NONE) : LB_NONE;
}
