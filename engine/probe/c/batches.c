// Tells which sequences and positions each call of llama_decode holds.
#include "batches.h"

#define DECODE_FAILED (-3)

// `struct llama_batch`. It is passed by value, and other versions may have more fields. So the probe hands on more
// bytes than it knows of. Those come from the caller's stack, and a function that does not expect them ignores them.
struct batch {
    int32_t count;
    int32_t *tokens;
    float *embeddings;
    int32_t *positions;
    int32_t *sequence_counts;
    int32_t **sequences;
    int8_t *outputs;
    uint64_t unknown[8];
};

static struct {
    struct batch (*batch_init)(int32_t count, int32_t embedding_width, int32_t sequences);
    void (*batch_free)(struct batch);
    void *(*get_memory)(void *context);
    int32_t (*memory_seq_pos_max)(void *memory, int32_t sequence);
    uint32_t (*n_ctx)(void *context);
    uint32_t (*n_ubatch)(void *context);
    uint32_t (*n_seq_max)(void *context);
    int32_t (*n_threads)(void *context);
    void *(*get_model)(void *context);
    uint32_t (*n_ctx_seq)(void *context);  // This and the following may be NULL.
    bool (*model_is_recurrent)(void *model);
    bool (*model_is_hybrid)(void *model);
    void *(*model_get_vocab)(void *model);
    bool (*vocab_is_eog)(void *vocabulary, int32_t token);
} llama;

static _Thread_local void *context_being_decoded;
static _Atomic uint64_t batches;
static _Atomic uint64_t contexts_freed;

void *current_context(void) {
    return context_being_decoded;
}

uint64_t freed_contexts(void) {
    return contexts_freed;
}

uint64_t context_events(void) {
    return batches + contexts_freed;
}

#define FIND(name) ((llama.name = (__typeof__(llama.name))find_symbol("llama_" #name, caller)) != NULL)

static bool find_functions(void *caller) {
    (void)FIND(n_ctx_seq);
    (void)FIND(model_is_recurrent);
    (void)FIND(model_is_hybrid);
    (void)FIND(model_get_vocab);
    (void)FIND(vocab_is_eog);
    return FIND(get_memory) && FIND(memory_seq_pos_max) && FIND(n_ctx) && FIND(n_ubatch) && FIND(n_seq_max) &&
           FIND(n_threads) && FIND(get_model);
}

bool llama_is_known(void *caller) {
    static _Atomic int state;
    if (check_once(&state, find_functions, caller)) return true;
    if (state == FAILED) tell_once("The probe does not know this version of llama.cpp, so requests are inferred.");
    return false;
}

// llama.cpp makes a batch of tokens and one of embeddings. Each must have its arrays where the probe expects them.
static bool check_batches(void *caller) {
    if (!FIND(batch_init) || !FIND(batch_free)) return false;
    struct batch of_tokens = llama.batch_init(2, 0, 1);
    struct batch of_embeddings = llama.batch_init(2, 4, 1);
    bool passed = of_tokens.count == 0 && of_tokens.tokens && !of_tokens.embeddings && !of_embeddings.tokens &&
                  of_embeddings.embeddings && of_tokens.positions && of_tokens.sequence_counts &&
                  of_tokens.sequences && of_tokens.outputs;
    // The list of each token's sequences ends with a null pointer.
    passed = passed && of_tokens.sequences[0] && of_tokens.sequences[1] && !of_tokens.sequences[2];
    llama.batch_free(of_tokens);
    llama.batch_free(of_embeddings);
    return passed;
}

static bool batches_are_known(void *caller) {
    static _Atomic int state;
    if (check_once(&state, check_batches, caller)) return true;
    if (state == FAILED) tell_once("The probe does not know this llama.cpp's batches, so requests are inferred.");
    return false;
}

void describe_context(void *context, void *caller) {
    uint64_t key = (uintptr_t)context;
    if (reader_knows(key) || !llama_is_known(caller)) return;
    void *model = llama.get_model(context);
    uint32_t shared = llama.n_ctx(context);
    uint32_t sequences = llama.n_seq_max(context);
    uint32_t positions = llama.n_ctx_seq ? llama.n_ctx_seq(context) : shared / (sequences ? sequences : 1);
    bool has_state = (llama.model_is_recurrent && llama.model_is_recurrent(model)) ||
                     (llama.model_is_hybrid && llama.model_is_hybrid(model));
    struct context_record record = {
        .context = key,
        .positions = positions,
        .micro_batch = llama.n_ubatch(context),
        .sequences = sequences,
        .splits_equally = has_state || positions < shared,
    };
    if (WRITE(RECORD_CONTEXT, WHOLE(record))) reader_learns(key);
}

bool ends_generation(void *context, int32_t token, void *caller) {
    if (!llama_is_known(caller) || !llama.model_get_vocab || !llama.vocab_is_eog) return false;
    return llama.vocab_is_eog(llama.model_get_vocab(llama.get_model(context)), token);
}

static uint32_t join_into_spans(const struct row *rows, int32_t count, struct span *spans) {
    uint32_t used = 0;
    for (int32_t place = 0; place < count; place++) {
        const struct row *row = &rows[place];
        // The rows of an image share a position, so any that does not go back continues the span.
        bool continues = place > 0 && row->sequence == row[-1].sequence && row->position >= row[-1].position;
        if (!continues) spans[used++] = (struct span){.sequence = row->sequence, .position = row->position};
        spans[used - 1].tokens++;
        if (row->is_output) spans[used - 1].outputs++;
    }
    return used;
}

void *begin_batch(void *context, const struct row *rows, int32_t count, void *caller) {
    void *outer_context = context_being_decoded;
    struct batch_record record = {.context = (uintptr_t)context, .start = now()};
    batches++;
    context_being_decoded = context;
    struct span *spans = ring_wants_more() ? malloc((size_t)count * sizeof *spans) : NULL;
    uint32_t *hashes = spans ? malloc((size_t)count * sizeof *hashes) : NULL;
    if (hashes) {
        hash_rows(context, rows, count, hashes);
        describe_context(context, caller);
        record.threads = (uint32_t)llama.n_threads(context);
        record.spans = join_into_spans(rows, count, spans);
        WRITE(RECORD_BATCH, WHOLE(record), {spans, record.spans * sizeof *spans},
              {hashes, (size_t)count * sizeof *hashes});
    }
    free(hashes);
    free(spans);
    return outer_context;
}

void end_batch(void *outer_context, int32_t status) {
    struct batch_end_record record = {.context = (uintptr_t)context_being_decoded, .end = now(), .status = status};
    context_being_decoded = outer_context;
    if (ring_wants_more()) WRITE(RECORD_BATCH_END, WHOLE(record));
}

// A batch may leave out its sequences (0), its positions (the next ones) and its outputs (the last token's).
static bool read_rows(void *context, const struct batch *batch, struct row *rows) {
    void *memory = llama.get_memory(context);
    for (int32_t place = 0; place < batch->count; place++) {
        struct row *row = &rows[place];
        row->sequence = batch->sequences && batch->sequences[place] ? batch->sequences[place][0] : 0;
        row->token = batch->tokens ? batch->tokens[place] : NO_TOKEN;
        row->is_output = batch->outputs ? batch->outputs[place] != 0 : place == batch->count - 1;
        if (batch->positions) {
            row->position = batch->positions[place];
        } else if (place > 0 && row->sequence == row[-1].sequence) {
            row->position = row[-1].position + 1;
        } else if ((uint32_t)row->sequence < llama.n_seq_max(context)) {
            row->position = memory ? llama.memory_seq_pos_max(memory, row->sequence) + 1 : 0;
        } else {
            return false;  // llama.cpp would abort if it were asked about this sequence.
        }
    }
    return true;
}

static int32_t time_batch(int32_t (*original)(void *, struct batch), void *context, struct batch *batch, void *caller) {
    bool is_readable = llama_is_known(caller) && batches_are_known(caller);
    is_readable = is_readable && batch->count > 0 && batch->count <= MOST_BATCH_TOKENS;
    struct row *rows = is_readable ? malloc((size_t)batch->count * sizeof *rows) : NULL;
    if (!rows || !read_rows(context, batch, rows)) {
        free(rows);
        return original(context, *batch);
    }
    void *outer_context = begin_batch(context, rows, batch->count, caller);
    free(rows);
    int32_t status = original(context, *batch);
    end_batch(outer_context, status);
    return status;
}

HOOK int32_t llama_decode(void *context, struct batch batch) {
    FIND_ORIGINAL(llama_decode);
    if (!original) return DECODE_FAILED;
    return is_measured ? time_batch(original, context, &batch, caller) : original(context, batch);
}

HOOK int32_t llama_encode(void *context, struct batch batch) {
    FIND_ORIGINAL(llama_encode);
    if (!original) return DECODE_FAILED;
    return is_measured ? time_batch(original, context, &batch, caller) : original(context, batch);
}

HOOK void llama_free(void *context) {
    FIND_ORIGINAL(llama_free);
    uint64_t key = (uintptr_t)context;
    reader_forgets(key);
    contexts_freed++;
    if (ring_is_open()) WRITE(RECORD_CONTEXT_FREED, WHOLE(key));
    if (original) original(context);
}
