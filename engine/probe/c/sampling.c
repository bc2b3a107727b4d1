// Times the sampler, and tells when a request's sampler is done with.
//
// llama.cpp's programs fetch a row of logits, apply their samplers to it, and have their chain accept the token. So a
// sample lasts from the fetch to that acceptance. Each request gets a fresh chain, or resets its slot's.
#include "probe.h"

#define NO_TOKEN (-1)

static _Thread_local struct sample_record pending;  // Its context is 0 if no sample has begun.
static _Thread_local uint64_t events_at_pending;

// The starts of `struct llama_sampler_i` and `struct llama_sampler`, which programs fill in for their own samplers.
struct sampler_methods {
    void *name;
};

struct sampler {
    const struct sampler_methods *methods;
};

// A sampler may leave its name out, and llama_sampler_name would then call a null pointer.
static bool has_name(const struct sampler *sampler) {
    return sampler && sampler->methods && sampler->methods->name;
}

static bool is_chain(void *sampler, void *caller) {
    static struct originals namers;
    struct original namer = find_original(&namers, "llama_sampler_name", caller);
    const char *(*name_of)(void *) = (const char *(*)(void *))namer.function;
    const char *name = name_of && has_name(sampler) ? name_of(sampler) : NULL;
    return name && strcmp(name, "chain") == 0;
}

// A grammar that refuses a token has the same row fetched again, which belongs to the same sample.
static void begin_sample(void *context, int32_t row, void *caller) {
    uint64_t events = context_events();
    if (pending.context == (uintptr_t)context && pending.row == row && events_at_pending == events) return;
    if (!ring_is_open()) return;
    describe_context(context, caller);
    events_at_pending = events;
    pending = (struct sample_record){.context = (uintptr_t)context, .row = row, .start = now()};
}

// Where batches and frees cannot be hooked, nothing shows that the context still lives, so it is asked nothing.
static void end_sample(void *chain, int32_t token, void *caller) {
    bool context_is_alive = events_at_pending > 0 && events_at_pending == context_events();
    pending.is_last = context_is_alive && ends_generation((void *)(uintptr_t)pending.context, token, caller);
    pending.sampler = (uintptr_t)chain;
    pending.end = now();
    if (ring_wants_more()) WRITE(RECORD_SAMPLE, WHOLE(pending));
    pending.context = 0;
}

static void retire(void *sampler, void *caller) {
    if (!ring_is_open() || !is_chain(sampler, caller)) return;
    uint64_t address = (uintptr_t)sampler;
    pending.context = 0;  // The prompt's tokens are accepted next, and they are no samples.
    if (ring_wants_more()) WRITE(RECORD_SAMPLER_RETIRED, WHOLE(address));
}

// The clock starts after the original, which first waits for the devices.
HOOK float *llama_get_logits_ith(void *context, int32_t row) {
    FIND_ORIGINAL(llama_get_logits_ith);
    if (!original) return NULL;
    float *logits = original(context, row);
    if (is_measured) begin_sample(context, row, caller);
    return logits;
}

// With sampling on the device, no logits are fetched.
HOOK int32_t llama_get_sampled_token_ith(void *context, int32_t row) {
    FIND_ORIGINAL(llama_get_sampled_token_ith);
    if (!original) return NO_TOKEN;
    int32_t token = original(context, row);
    if (is_measured) begin_sample(context, row, caller);
    return token;
}

HOOK void llama_sampler_accept(void *sampler, int32_t token) {
    FIND_ORIGINAL(llama_sampler_accept);
    if (!original) return;
    bool ends_a_sample = pending.context && is_measured && is_chain(sampler, caller);
    original(sampler, token);
    if (ends_a_sample && pending.context) end_sample(sampler, token, caller);
}

// A library that calls its own llama_sampler_accept directly shows the end of a sample only here.
HOOK int32_t llama_sampler_sample(void *sampler, void *context, int32_t row) {
    FIND_ORIGINAL(llama_sampler_sample);
    if (!original) return NO_TOKEN;
    int32_t token = original(sampler, context, row);
    if (pending.context && is_measured) end_sample(sampler, token, caller);
    return token;
}

// A server may go on with a clone, when it takes back drafted tokens.
HOOK void *llama_sampler_clone(void *sampler) {
    FIND_ORIGINAL(llama_sampler_clone);
    if (!original) return NULL;
    void *clone = original(sampler);
    if (is_measured && ring_is_open() && is_chain(sampler, caller) && ring_wants_more()) {
        uint64_t addresses[] = {(uintptr_t)sampler, (uintptr_t)clone};
        WRITE(RECORD_SAMPLER_CLONED, WHOLE(addresses));
    }
    return clone;
}

HOOK void llama_sampler_reset(void *sampler) {
    FIND_ORIGINAL(llama_sampler_reset);
    if (is_measured) retire(sampler, caller);
    if (original) original(sampler);
}

HOOK void llama_sampler_free(void *sampler) {
    FIND_ORIGINAL(llama_sampler_free);
    if (is_measured) retire(sampler, caller);
    if (original) original(sampler);
}
