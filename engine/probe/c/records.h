// What the probe tells llmtop. `engine/probe/decoding.py` reads the same layouts.
//
// Times are nanoseconds of CLOCK_MONOTONIC. Contexts, schedulers, samplers and buffers are told apart by their
// addresses. No record holds a token id. One holds a prompt's text, but only while llmtop asks for that.
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#define RING_MAGIC 0x34706f746d6c6cull  // "llmtop4"; the digit changes with any layout in this file
#define RING_HEAD_BYTES 4096
#define RING_CAPACITY (16u << 20)
#define SPARE_BYTES (1u << 20)  // With less room than this, the probe starts no new record.

// The first page of the shared memory. The records follow it.
struct ring_head {
    uint64_t magic;
    _Atomic uint64_t written;         // bytes since the start; only the probe changes it
    _Atomic uint64_t dropped_passes;  // likewise
    _Atomic uint64_t read;            // bytes since the start; only llmtop changes it
    _Atomic uint64_t epoch;           // llmtop raises it to have each graph and context described again
    _Atomic uint64_t step_every;      // llmtop sets it to have one pass in so many stepped through on devices
    _Atomic uint64_t step_until;      // llmtop keeps this time just ahead, so that stepping ends when llmtop does
    _Atomic uint64_t text_until;      // likewise, for --show-prompts
    _Atomic uint64_t stamp_every;     // llmtop sets it to have a Vulkan device stamp one pass in so many
};

enum record_kind {
    RECORD_GAP = 1,  // Records were dropped just before this one. It has no body.
    RECORD_NOTICE,   // The body is a sentence for the user.
    RECORD_BUILD,    // The body is lines of NAME=VALUE: ggml's version, and the instructions that it uses.
    RECORD_CONTEXT,
    RECORD_CONTEXT_FREED,  // The body is the context's address.
    RECORD_GRAPH,
    RECORD_BATCH,
    RECORD_BATCH_END,
    RECORD_PASS,
    RECORD_TRANSFER,
    RECORD_SAMPLE,
    RECORD_SAMPLER_CLONED,   // The body is the addresses of the original and of the clone.
    RECORD_SAMPLER_RETIRED,  // The body is the address of a sampler that was reset or freed.
    RECORD_DEVICE,
    RECORD_PROMPT,
    RECORD_KERNELS,  // The body is the start of a split, and then its kernels. It may come before or after its pass.
};

struct record_head {
    uint32_t kind;
    uint32_t size;  // of the body
};

struct context_record {
    uint64_t context;
    uint32_t positions;  // that one sequence may have
    uint32_t micro_batch;
    uint32_t sequences;
    uint32_t splits_equally;  // 1 if each pass takes the same number of tokens from each of its sequences
};

// It is followed by its tensors. The first `nodes` of them are the nodes, in the order in which they run.
struct graph_record {
    uint64_t id;
    uint32_t nodes;
    uint32_t tensors;
    char path[4096];  // of the file that its weights are mapped from, if any
};

struct tensor_record {
    int64_t shape[4];
    uint64_t size;
    uint64_t buffer;
    uint64_t buffer_size;
    int32_t sources[10];  // places among the graph's tensors, or -1
    int32_t view_of;      // likewise
    int32_t flags;
    int32_t is_host;
    int32_t buffer_usage;
    char name[64];
    char op[32];
    char type[16];
    char buffer_name[48];
};

// Tokens that follow each other both in a batch and in their sequence.
struct span {
    int32_t sequence;  // -1 if it is not known
    int32_t position;
    int32_t tokens;
    int32_t outputs;
};

// One call of llama_decode begins. Its spans follow, and then a uint32_t hash for each token, or 0.
struct batch_record {
    uint64_t context;
    uint64_t start;
    uint32_t threads;  // that the context uses for single tokens
    uint32_t spans;
};

struct batch_end_record {
    uint64_t context;
    uint64_t end;
    int64_t status;
};

// One computation of a graph. Its splits follow, then the stamps of all splits, and then its spans.
// If it has spans, a uint32_t hash for each token follows.
struct pass_record {
    uint64_t context;    // 0 outside llama_decode
    uint64_t scheduler;  // 0 if the scheduler could not be hooked
    uint64_t graph;
    uint64_t start;
    uint64_t end;  // A device may still be at work then, until a later wait.
    uint32_t tokens;
    uint32_t outputs;
    uint32_t threads;
    uint32_t splits;
    uint32_t stamps;
    uint32_t spans;  // only outside llama_decode, where the graph's own input gives the positions
};

// Consecutive nodes on one backend. A stamp is the time at which a node ended.
struct split {
    uint64_t start;
    uint64_t end;
    int32_t first_node;
    int32_t nodes;
    int32_t stamps;
    int32_t is_stepped;  // 1 if the probe ran the nodes one by one, and so has a stamp for each
    char backend[32];
};

// One kernel on a device, by the device's own clock.
struct kernel {
    int32_t node;   // the first of its nodes, counted in its split; -1 for a time in which the device may have idled
    int32_t nodes;  // several if they were fused
    uint64_t ns;
};

// A copy between two buffers, or a wait for a device, which has no target.
struct transfer_record {
    uint64_t start;
    uint64_t end;
    uint64_t size;
    char source[48];
    char target[48];
};

struct device_record {
    uint64_t total_bytes;  // 0 if it was not asked
    char name[48];
    char description[128];
};

struct sample_record {
    uint64_t context;
    uint64_t sampler;
    uint64_t start;
    uint64_t end;
    int32_t row;  // of the batch, as llama_get_logits_ith counts it
    int32_t is_last;  // 1 if the token ends a generation
};

// A text was tokenized. A uint32_t hash for each token follows, and then the text.
struct prompt_record {
    uint64_t arrival;
    uint32_t tokens;
    uint32_t text_bytes;
};
