// The probe times an unmodified ggml program from inside. LD_PRELOAD puts its hooks before ggml's and llama.cpp's own
// functions. Each hook calls the original, and writes a record to memory that llmtop reads.
//
// The program comes first. So the probe has no constructor and no thread, waits for nothing, holds no lock while an
// original runs, and only forwards calls once it doubts anything. A C++ exception may pass through any hook, so no
// state that outlives a call points into the stack.
//
// It must load on glibc 2.28, whichever glibc it is built with. So it calls nothing that is newer, or that newer headers
// rename: stat and its kin, scanf and its kin, and strtol and its kin.
#pragma once

#define _GNU_SOURCE
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "records.h"

#define HOOK __attribute__((visibility("default")))
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

static inline uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000000000u + (uint64_t)time.tv_nsec;
}

static inline uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15u;
    return hash ^ (hash >> 29);
}

// Copies as much as fits into an array that holds zeros.
#define COPY_TEXT(array, text) copy_text(array, sizeof(array), text)
static inline void copy_text(char *target, size_t room, const char *text) {
    if (text) memcpy(target, text, strnlen(text, room - 1));
}

// ---- ring.c

struct piece {
    const void *data;
    size_t size;
};

// Writes one record, which is made of pieces. Returns false if it was dropped.
bool ring_write(enum record_kind kind, const struct piece *pieces, size_t count);
#define WRITE(kind, ...) \
    ring_write(kind, (struct piece[]){__VA_ARGS__}, sizeof((struct piece[]){__VA_ARGS__}) / sizeof(struct piece))
#define WHOLE(variable) {&(variable), sizeof(variable)}

bool ring_is_open(void);
// Tells whether there is room to spare. If not, the caller leaves its record out, and the gap is noted.
bool ring_wants_more(void);
void ring_count_dropped_pass(void);
uint64_t ring_step_every(void);
uint64_t ring_stamp_every(void);
bool ring_wants_text(void);

// These keep track of the descriptions that the present reader has had.
bool reader_knows(uint64_t key);
void reader_learns(uint64_t key);
void reader_forgets(uint64_t key);
void tell_once(const char *sentence);

// ---- symbols.c

// Finds the definition that code at `caller` would reach without the probe, or gives NULL.
void *find_symbol(const char *name, void *caller);

struct original {
    void *function;    // NULL if no loaded library has it
    bool is_measured;  // false behind another probe, and for a second copy of ggml, whose layouts may differ
};

// A hook's memory of its originals. A library that is loaded with RTLD_LOCAL has its own, so they go by caller.
struct originals {
    _Atomic size_t count;
    struct {
        _Atomic bool is_ready;
        void *caller;  // NULL stands for any caller
        struct original original;
    } known[64];
};

struct original find_original(struct originals *originals, const char *name, void *caller);

// Declares `caller`, `original` and `is_measured` in the hook called `name`.
#define FIND_ORIGINAL(name)                                            \
    static struct originals originals;                                 \
    void *caller = __builtin_return_address(0);                        \
    struct original found = find_original(&originals, #name, caller);  \
    __typeof__(name) *original = (__typeof__(name) *)found.function;   \
    bool is_measured __attribute__((unused)) = found.is_measured

// A check that runs once. Until it has passed, and while another thread runs it, the answer is false.
enum { UNCHECKED, CHECKING, PASSED, FAILED };
bool check_once(_Atomic int *state, bool (*check)(void *caller), void *caller);

// ---- layouts.c

// `struct ggml_tensor`, as far as the probe reads it.
struct tensor {
    int type;
    void *buffer;
    int64_t ne[4];
    size_t nb[4];
    int op;
    int32_t op_params[16];
    int32_t flags;
    struct tensor *src[10];
    struct tensor *view_src;
    size_t view_offs;
    void *data;
    char name[64];
};

// The start of `struct ggml_cplan`.
struct plan {
    size_t work_size;
    void *work_data;
    int threads;
    void *thread_pool;
    bool (*abort_callback)(void *);
    void *abort_data;
};

// Room for a `struct ggml_cgraph`, whose fields the probe never reads.
struct graph_storage {
    uint64_t words[64];
};

extern struct ggml_functions {
    int (*graph_n_nodes)(void *graph);
    struct tensor **(*graph_nodes)(void *graph);
    struct graph_storage (*graph_view)(void *graph, int first, int end);  // may be NULL
    const char *(*op_name)(int op);
    const char *(*op_desc)(const struct tensor *);
    const char *(*type_name)(int type);
    size_t (*nbytes)(const struct tensor *);
    const char *(*backend_name)(void *backend);
    void (*backend_synchronize)(void *backend);
    const char *(*backend_buffer_name)(void *buffer);
    int (*backend_buffer_get_usage)(void *buffer);
    size_t (*backend_buffer_get_size)(void *buffer);
    bool (*backend_buffer_is_host)(void *buffer);
    // The first of these is NULL unless ggml has all of them.
    const char *(*backend_dev_name)(void *device);
    const char *(*backend_dev_description)(void *device);
    void (*backend_dev_memory)(void *device, size_t *free_bytes, size_t *total_bytes);
    void *(*backend_get_device)(void *backend);
    void *(*backend_buffer_get_type)(void *buffer);
    void *(*backend_buft_get_device)(void *buffer_type);
} ggml;

// `ggml` may be used, and tensors read, once this has returned true.
bool tensors_are_known(void *caller);
// The caller must lie in ggml's CPU backend.
bool plans_are_known(void *caller);
void describe_build(void *caller);

// ---- graphs.c

// What the probe needs of a graph in each pass.
struct outline {
    uint64_t id;  // the same for all graphs of one structure, whatever their batch size and cache length
    uint32_t tokens;
    uint32_t outputs;
    int rope_node;  // the first node that reads the positions, or -1
};

struct outline outline_of(void *graph);
// Tells the reader of a graph, unless it knows it. Returns false if that failed.
bool describe_graph(void *graph, uint64_t id);
// Fills `spans`, which has room for `outline->tokens`, and returns their number.
uint32_t read_positions(void *graph, const struct outline *outline, struct span *spans);
const int32_t *read_tokens(void *graph, const struct outline *outline);

// ---- prompts.c

// Fills in a hash for each token of some spans whose sequences are not known. `tokens` may be NULL.
void hash_spans(const struct span *spans, uint32_t count, const int32_t *tokens, uint32_t *hashes);

// ---- devices.c

// Tells the reader of a backend's device, unless it knows it.
void describe_device(void *backend, const char *name);
bool is_remote(const char *name);
bool is_vulkan(const char *name);
const char *name_of_backend(void *backend);
const char *name_of_buffer(void *buffer);

// ---- vulkan.c

// Between these two, this thread's kernels get timestamps. With a NULL backend they get none.
void begin_stamps(void *backend, void *graph);
void end_stamps(uint64_t split_start);
// Tells the reader the times of a backend's kernels. The program must just have waited for that backend.
void collect_stamps(void *backend);

// ---- passes.c

// The name of the backend that got this thread's latest split.
const char *latest_backend(void);

// ---- batches.c

// The context of the llama_decode that this thread is in, or NULL.
void *current_context(void);
uint64_t freed_contexts(void);
// A count that grows with each batch, and with each context that is freed.
uint64_t context_events(void);
void describe_context(void *context, void *caller);
bool ends_generation(void *context, int32_t token, void *caller);
