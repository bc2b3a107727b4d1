// Follows `llama_batch_ext`, which newer programs pass to llama_process in place of llama_decode.
//
// That struct is opaque, so the probe keeps its own list of rows by watching the calls that fill it.
#include "batches.h"

#include <pthread.h>

#define PROCESS_FAILED (-3)
#define BATCH_IS_FULL (-1)

// `struct llama_embd`, which is passed by value, with room for fields that other versions may add.
struct embeddings {
    uint64_t words[8];
};

struct shadow {
    void *batch;
    struct row *rows;
    int32_t count;
    int32_t room;
    bool is_incomplete;
};

// The lock is held for a few instructions, and never while llama.cpp runs.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct shadow shadows[64];
static _Atomic bool missed_a_call;

// Returns the batch's shadow with the lock held, or NULL without it.
static struct shadow *lock_shadow(void *batch) {
    bool is_locked = false;
    for (int attempt = 0; attempt < 10000 && !is_locked; attempt++) is_locked = pthread_mutex_trylock(&lock) == 0;
    if (!is_locked) {
        missed_a_call = true;
        return NULL;
    }
    struct shadow *unused = NULL;
    for (struct shadow *shadow = shadows; shadow < shadows + COUNT_OF(shadows); shadow++) {
        if (shadow->batch == batch) return shadow;
        if (!shadow->batch && !unused) unused = shadow;
    }
    if (unused) {
        unused->batch = batch;
    } else {
        pthread_mutex_unlock(&lock);
    }
    return unused;
}

static bool make_room(struct shadow *shadow) {
    if (shadow->count < shadow->room) return true;
    int32_t room = shadow->room ? 2 * shadow->room : 64;
    struct row *rows = room <= MOST_BATCH_TOKENS ? realloc(shadow->rows, (size_t)room * sizeof *rows) : NULL;
    if (!rows) return false;
    shadow->rows = rows;
    shadow->room = room;
    return true;
}

// `place` is what llama.cpp returned for the row, and is returned again.
static int32_t add_row(void *batch, int32_t sequence, int32_t token, int32_t place) {
    struct shadow *shadow = place >= 0 ? lock_shadow(batch) : NULL;
    if (!shadow) return place;
    if (place == 0) {  // The batch was cleared.
        shadow->count = 0;
        shadow->is_incomplete = false;
    }
    // One of these functions may call another, so a row can be reported twice.
    if (place == shadow->count && make_room(shadow)) {
        shadow->rows[shadow->count++] = (struct row){.sequence = sequence, .token = token};
    } else if (place != shadow->count - 1) {
        shadow->is_incomplete = true;
    } else {
        shadow->rows[place].token = token;
    }
    pthread_mutex_unlock(&lock);
    return place;
}

// Either of `position` and `is_output` may be NULL.
static void change_row(void *batch, int32_t place, const int32_t *position, const bool *is_output) {
    struct shadow *shadow = lock_shadow(batch);
    if (!shadow) return;
    if (place < 0 || place >= shadow->count) {
        shadow->is_incomplete = true;
    } else {
        if (position) shadow->rows[place].position = *position;
        if (is_output) shadow->rows[place].is_output = *is_output;
    }
    pthread_mutex_unlock(&lock);
}

HOOK int32_t llama_batch_ext_add(void *batch, int32_t sequence) {
    FIND_ORIGINAL(llama_batch_ext_add);
    return original ? add_row(batch, sequence, NO_TOKEN, original(batch, sequence)) : BATCH_IS_FULL;
}

HOOK int32_t llama_batch_ext_add_token(void *batch, int32_t sequence, int32_t token) {
    FIND_ORIGINAL(llama_batch_ext_add_token);
    return original ? add_row(batch, sequence, token, original(batch, sequence, token)) : BATCH_IS_FULL;
}

HOOK int32_t llama_batch_ext_add_embd(void *batch, int32_t sequence, struct embeddings embeddings) {
    FIND_ORIGINAL(llama_batch_ext_add_embd);
    return original ? add_row(batch, sequence, NO_TOKEN, original(batch, sequence, embeddings)) : BATCH_IS_FULL;
}

HOOK int32_t llama_batch_ext_add_embd_row(void *batch, int32_t sequence, int32_t row) {
    FIND_ORIGINAL(llama_batch_ext_add_embd_row);
    return original ? add_row(batch, sequence, NO_TOKEN, original(batch, sequence, row)) : BATCH_IS_FULL;
}

HOOK bool llama_batch_ext_set_pos(void *batch, int32_t place, const int32_t *position) {
    FIND_ORIGINAL(llama_batch_ext_set_pos);
    if (!original || !original(batch, place, position)) return false;
    change_row(batch, place, position, NULL);
    return true;
}

HOOK bool llama_batch_ext_set_output_logits(void *batch, int32_t place, bool is_output) {
    FIND_ORIGINAL(llama_batch_ext_set_output_logits);
    if (!original || !original(batch, place, is_output)) return false;
    change_row(batch, place, NULL, &is_output);
    return true;
}

HOOK bool llama_batch_ext_set_output_embd(void *batch, int32_t place, bool is_output) {
    FIND_ORIGINAL(llama_batch_ext_set_output_embd);
    if (!original || !original(batch, place, is_output)) return false;
    change_row(batch, place, NULL, &is_output);
    return true;
}

HOOK void llama_batch_ext_free(void *batch) {
    FIND_ORIGINAL(llama_batch_ext_free);
    struct shadow *shadow = lock_shadow(batch);
    if (shadow) {
        free(shadow->rows);
        *shadow = (struct shadow){0};
        pthread_mutex_unlock(&lock);
    }
    if (original) original(batch);
}

// Returns a copy of a batch's rows, or NULL if they are not all known.
static struct row *copy_rows(void *batch, int32_t *count) {
    struct shadow *shadow = lock_shadow(batch);
    if (!shadow) return NULL;
    bool is_whole = shadow->count > 0 && !shadow->is_incomplete && !atomic_exchange(&missed_a_call, false);
    size_t size = (size_t)shadow->count * sizeof *shadow->rows;
    struct row *rows = is_whole ? malloc(size) : NULL;
    if (rows) memcpy(rows, shadow->rows, size);
    *count = shadow->count;
    pthread_mutex_unlock(&lock);
    return rows;
}

HOOK int32_t llama_process(void *context, int type, void *batch) {
    FIND_ORIGINAL(llama_process);
    if (!original) return PROCESS_FAILED;
    int32_t count = 0;
    struct row *rows = is_measured && llama_is_known(caller) ? copy_rows(batch, &count) : NULL;
    if (!rows) return original(context, type, batch);
    void *outer_context = begin_batch(context, rows, count, caller);
    free(rows);
    int32_t status = original(context, type, batch);
    end_batch(outer_context, status);
    return status;
}
