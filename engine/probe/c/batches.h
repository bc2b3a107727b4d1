// What batches.c and extended_batches.c share.
#pragma once

#include "probe.h"

#define MOST_BATCH_TOKENS (1 << 20)

#define NO_TOKEN (-1)

// One token of a batch.
struct row {
    int32_t sequence;
    int32_t position;
    int32_t token;  // NO_TOKEN for an embedding. It never leaves the process.
    bool is_output;
};

// Announces a batch, and returns the context that the caller must give back to `end_batch`.
void *begin_batch(void *context, const struct row *rows, int32_t count, void *caller);
void end_batch(void *outer_context, int32_t status);
bool llama_is_known(void *caller);
void hash_rows(void *context, const struct row *rows, int32_t count, uint32_t *hashes);
