// Tells when a prompt arrives, and which runs of tokens prompts and answers have in common.
//
// A server tokenizes a prompt before it queues the request. Each token is told as a hash of the WINDOW tokens that end
// with it. The hash's key is random and never leaves this process, so the reader learns only which runs are equal.
#include "batches.h"

#include <sys/random.h>

#define WINDOW 8
#define MOST_PROMPT_TOKENS (1 << 20)
#define MOST_TEXT_BYTES (2 << 20)
#define TOKENIZING_FAILED INT32_MIN
#define UNKNOWN_HASH 0
#define ENDS_MESSAGE 1u  // the lowest bit of a hash

// The latest tokens of one sequence, each at its position modulo their number.
struct trail {
    void *context;
    int32_t sequence;
    int32_t known_from;
    int32_t next_position;
    int32_t tokens[64];
};

enum { NOT_ASKED, ORDINARY, ENDING };

static _Atomic uint64_t keys[2];
static struct trail trails[512];

// Returns 0 if the system gives no random bytes. Then nothing is hashed.
static uint64_t key(int which) {
    uint64_t known = keys[which];
    uint64_t fresh = 0;
    if (known || getrandom(&fresh, sizeof fresh, GRND_NONBLOCK) != sizeof fresh) return known;
    return atomic_compare_exchange_strong(&keys[which], &known, fresh | 1) ? fresh | 1 : known;
}

// `sum` is the polynomial of a window's tokens at the first key. The result is never UNKNOWN_HASH.
static inline uint32_t finish_hash(uint64_t sum, uint64_t second_key) {
    sum = (sum ^ (sum >> 32) ^ second_key) * 0x9e3779b97f4a7c15ull;
    sum = (sum ^ (sum >> 29)) * second_key;
    return ((uint32_t)(sum >> 32) & ~ENDS_MESSAGE) | 2;
}

static uint32_t hash_of_row(void *context, const struct row *row) {
    struct trail *trail = &trails[(((uintptr_t)context >> 4) + (uint32_t)row->sequence) % COUNT_OF(trails)];
    int32_t room = (int32_t)COUNT_OF(trail->tokens);
    if (row->position < 0 || row->position == INT32_MAX) return UNKNOWN_HASH;
    // A sequence goes back a little when drafted tokens are rejected.
    bool follows = trail->context == context && trail->sequence == row->sequence &&
                   row->position >= trail->known_from && row->position <= trail->next_position &&
                   trail->next_position - row->position <= room - WINDOW;
    if (!follows) trail->known_from = row->position;
    if (row->token < 0) trail->known_from = row->position + 1;
    trail->context = context;
    trail->sequence = row->sequence;
    trail->next_position = row->position + 1;
    trail->tokens[row->position % room] = row->token;

    int32_t first = row->position >= WINDOW ? row->position - WINDOW + 1 : 0;
    uint64_t base = key(0);
    if (first < trail->known_from || !base) return UNKNOWN_HASH;
    uint64_t sum = 0;
    for (int32_t position = first; position <= row->position; position++) {
        sum = sum * base + (uint64_t)trail->tokens[position % room] + 1;
    }
    return finish_hash(sum, key(1));
}

void hash_rows(void *context, const struct row *rows, int32_t count, uint32_t *hashes) {
    for (int32_t place = 0; place < count; place++) hashes[place] = hash_of_row(context, &rows[place]);
}

void hash_spans(const struct span *spans, uint32_t count, const int32_t *tokens, uint32_t *hashes) {
    size_t place = 0;
    for (uint32_t span = 0; span < count; span++) {
        for (int32_t offset = 0; offset < spans[span].tokens; offset++, place++) {
            struct row row = {(int32_t)span, spans[span].position + offset, tokens ? tokens[place] : NO_TOKEN, false};
            hashes[place] = hash_of_row(trails, &row);
        }
    }
}

// A chat template ends each message with a token that would end a generation. Each token is asked about once.
static void mark_message_ends(void *vocabulary, const int32_t *tokens, int32_t count, uint32_t *hashes, void *caller) {
    static struct originals askers;
    static void *_Atomic known_vocabulary;
    static uint8_t kinds[1 << 19];
    bool (*is_ending)(void *, int32_t) =
        (bool (*)(void *, int32_t))find_original(&askers, "llama_vocab_is_eog", caller).function;
    if (!is_ending) return;
    void *former = atomic_exchange(&known_vocabulary, vocabulary);
    if (former && former != vocabulary) memset(kinds, NOT_ASKED, sizeof kinds);
    for (int32_t place = 0; place < count; place++) {
        uint32_t token = (uint32_t)tokens[place];
        if (token >= sizeof kinds) continue;
        if (kinds[token] == NOT_ASKED) kinds[token] = is_ending(vocabulary, tokens[place]) ? ENDING : ORDINARY;
        if (kinds[token] == ENDING) hashes[place] |= ENDS_MESSAGE;
    }
}

static void hash_prompt(const int32_t *tokens, int32_t count, uint32_t *hashes) {
    uint64_t base = key(0);
    uint64_t second_key = key(1);
    uint64_t weight_of_oldest = 1;
    for (int place = 0; place < WINDOW; place++) weight_of_oldest *= base;
    uint64_t sum = 0;
    for (int32_t place = 0; place < count; place++) {
        uint64_t change = (uint64_t)tokens[place] + 1;
        if (place >= WINDOW) change -= ((uint64_t)tokens[place - WINDOW] + 1) * weight_of_oldest;
        sum = sum * base + change;
        hashes[place] = finish_hash(sum, second_key);
    }
}

HOOK int32_t llama_tokenize(void *vocabulary, const char *text, int32_t text_bytes, int32_t *tokens, int32_t room,
                            bool adds_special, bool parses_special) {
    FIND_ORIGINAL(llama_tokenize);
    if (!original) return TOKENIZING_FAILED;
    struct prompt_record record = {.arrival = now()};
    int32_t count = original(vocabulary, text, text_bytes, tokens, room, adds_special, parses_special);
    if (!is_measured || count <= 0 || count > room || count > MOST_PROMPT_TOKENS) return count;
    uint32_t *hashes = key(0) && key(1) && ring_wants_more() ? malloc((size_t)count * sizeof *hashes) : NULL;
    if (!hashes) return count;
    hash_prompt(tokens, count, hashes);
    mark_message_ends(vocabulary, tokens, count, hashes, caller);
    record.tokens = (uint32_t)count;
    if (ring_wants_text() && text_bytes > 0 && text_bytes <= MOST_TEXT_BYTES) record.text_bytes = (uint32_t)text_bytes;
    WRITE(RECORD_PROMPT, WHOLE(record), {hashes, (size_t)count * sizeof *hashes}, {text, record.text_bytes});
    free(hashes);
    return count;
}
