// Times each forward pass: its splits on every backend, and its nodes on the processor.
//
// The scheduler cuts a graph into splits, and hands each to a backend. The CPU backend's first thread asks the plan's
// abort callback after every node. A clock read there times each node, and leaves the graph, its fusion and its
// threads as they are.
#include "probe.h"

#define STATUS_SUCCESS 0
#define STATUS_FAILED (-1)
#define MOST_SPANS 8192
#define LONG_PASS_TOKENS 32  // Beside the work of so many tokens, stamps cost nothing.
// One pass in so many goes without stamps, so that llmtop can measure what they cost.
#define PLAIN_WHILE_UNKNOWN 2
#define PLAIN_WHILE_CHEAP 64

struct pass {
    struct pass_record record;
    struct tensor **nodes;
    uint32_t node_count;  // There is room for as many splits, and as many stamps.
    struct split *splits;
    uint64_t *stamps;
    struct span *spans;
    uint32_t *hashes;  // one for each token, if there are spans
    struct split *open_split;
    bool is_stepped;
    bool is_stamped;
    struct plan programs_plan;  // with the program's own abort callback
};

static _Thread_local struct pass *current_pass;
static _Thread_local bool is_in_scheduler;
static _Thread_local char backend_of_latest_split[32];
static _Atomic uint64_t scheduler_resets;

const char *latest_backend(void) {
    return backend_of_latest_split;
}

// A scheduler must be reset before it takes another graph. Until then the outline holds, and no node is read for it.
static struct outline remembered_outline(void *graph) {
    static _Thread_local struct {
        void *graph;
        int nodes;
        uint64_t resets;
        struct outline outline;
    } latest;
    int nodes = ggml.graph_n_nodes(graph);
    uint64_t resets = scheduler_resets;
    if (resets == 0 || latest.graph != graph || latest.nodes != nodes || latest.resets != resets) {
        latest.graph = graph;
        latest.nodes = nodes;
        latest.resets = resets;
        latest.outline = outline_of(graph);
    }
    return latest.outline;
}

static bool is_due_for_stepping(uint64_t graph_id) {
    // Each graph has its own count, so that a draft and its target cannot fall in step with it.
    static _Atomic uint64_t passes[64];
    uint64_t every = ring_step_every();
    return every > 0 && ++passes[graph_id % COUNT_OF(passes)] % every == 0;
}

static bool is_due_for_stamps(const struct outline *outline) {
    static _Atomic uint64_t passes[64];
    if (outline->tokens >= LONG_PASS_TOKENS) return true;
    uint64_t every = ring_stamp_every();
    uint64_t number = passes[outline->id % COUNT_OF(passes)]++;
    if (every > 1) return number % every == 0;
    return (number + 1) % (every ? PLAIN_WHILE_CHEAP : PLAIN_WHILE_UNKNOWN) != 0;
}

// Returns NULL if the pass cannot be timed.
static struct pass *begin_pass(void *scheduler, void *graph) {
    if (!ring_wants_more()) return NULL;
    struct outline outline = scheduler ? remembered_outline(graph) : outline_of(graph);
    void *context = current_context();
    uint32_t nodes = (uint32_t)ggml.graph_n_nodes(graph);
    uint32_t spans = context || outline.tokens > MOST_SPANS ? 0 : outline.tokens;
    size_t arrays = nodes * (sizeof(struct split) + sizeof(uint64_t)) + spans * sizeof(struct span);
    arrays += spans * sizeof(uint32_t);
    struct pass *pass = malloc(sizeof *pass + arrays);
    if (!pass) return NULL;
    *pass = (struct pass){.nodes = ggml.graph_nodes(graph), .node_count = nodes};
    pass->splits = (struct split *)(pass + 1);
    pass->stamps = (uint64_t *)(pass->splits + nodes);
    pass->spans = (struct span *)(pass->stamps + nodes);
    pass->hashes = (uint32_t *)(pass->spans + spans);
    pass->is_stepped = is_due_for_stepping(outline.id);
    pass->is_stamped = is_due_for_stamps(&outline);
    pass->record = (struct pass_record){
        .context = (uintptr_t)context,
        .scheduler = (uintptr_t)scheduler,
        .graph = outline.id,
        .tokens = outline.tokens,
        .outputs = outline.outputs,
        .spans = spans ? read_positions(graph, &outline, pass->spans) : 0,
    };
    if (pass->record.spans) hash_spans(pass->spans, pass->record.spans, read_tokens(graph, &outline), pass->hashes);
    pass->record.start = now();
    return pass;
}

// A new graph is described after the clock has stopped.
static void end_pass(struct pass *pass, void *graph, int status) {
    struct pass_record *record = &pass->record;
    record->end = now();
    if (status == STATUS_SUCCESS) {
        bool is_written = describe_graph(graph, record->graph) &&
                          WRITE(RECORD_PASS, {record, sizeof *record},
                                {pass->splits, record->splits * sizeof *pass->splits},
                                {pass->stamps, record->stamps * sizeof *pass->stamps},
                                {pass->spans, record->spans * sizeof *pass->spans},
                                {pass->hashes, record->spans ? record->tokens * sizeof *pass->hashes : 0});
        if (!is_written) ring_count_dropped_pass();
    }
    free(pass);
}

// A split's graph is a view, whose nodes lie among the whole graph's. Returns false for any other graph.
static bool open_split(struct pass *pass, void *graph, const char *backend) {
    uintptr_t offset = (uintptr_t)ggml.graph_nodes(graph) - (uintptr_t)pass->nodes;
    uintptr_t first = offset / sizeof *pass->nodes;
    uint32_t count = (uint32_t)ggml.graph_n_nodes(graph);
    if (first >= pass->node_count || count > pass->node_count - first) return false;
    if (pass->record.splits == pass->node_count) return false;
    struct split *split = &pass->splits[pass->record.splits++];
    *split = (struct split){.first_node = (int32_t)first, .nodes = (int32_t)count};
    COPY_TEXT(split->backend, backend);
    memcpy(backend_of_latest_split, split->backend, sizeof split->backend);
    pass->open_split = split;
    split->start = now();
    return true;
}

static void close_split(struct pass *pass) {
    pass->open_split->end = now();
    pass->open_split = NULL;
}

static void stamp(struct pass *pass) {
    if (pass->record.stamps == pass->node_count) return;
    pass->stamps[pass->record.stamps++] = now();
    pass->open_split->stamps++;
}

static bool after_node(void *data) {
    struct pass *pass = data;
    stamp(pass);
    const struct plan *theirs = &pass->programs_plan;
    return theirs->abort_callback && theirs->abort_callback(theirs->abort_data);
}

HOOK int ggml_graph_compute(void *graph, struct plan *plan) {
    FIND_ORIGINAL(ggml_graph_compute);
    if (!original) return STATUS_FAILED;
    if (!is_measured || !tensors_are_known(caller)) return original(graph, plan);

    // Where the scheduler is linked statically, as in Ollama before 0.30, this call is all that shows of a pass.
    struct pass *own_pass = is_in_scheduler ? NULL : begin_pass(NULL, graph);
    struct pass *pass = is_in_scheduler ? current_pass : own_pass;
    if (!pass) {
        int status = original(graph, plan);
        // It is counted at its end, so that a reader that has come meanwhile knows that the program was at work.
        if (!is_in_scheduler) ring_count_dropped_pass();
        return status;
    }
    describe_build(caller);
    bool may_stamp = plans_are_known(caller);
    bool has_own_split = !pass->open_split && open_split(pass, graph, "CPU");
    // Another backend may call the processor's for a part of its own split.
    may_stamp = may_stamp && pass->open_split && strcmp(pass->open_split->backend, "CPU") == 0;

    if (may_stamp) {
        pass->programs_plan = *plan;
        pass->record.threads = (uint32_t)plan->threads;
        plan->abort_callback = after_node;
        plan->abort_data = pass;
        pass->open_split->start = now();
    }
    int status = original(graph, plan);
    if (may_stamp) {
        plan->abort_callback = pass->programs_plan.abort_callback;
        plan->abort_data = pass->programs_plan.abort_data;
    }
    if (has_own_split) close_split(pass);
    if (own_pass) end_pass(own_pass, graph, status);
    return status;
}

static bool computes_nothing(const struct tensor *node) {
    static const char *const views[] = {"NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"};
    for (size_t view = 0; view < COUNT_OF(views); view++) {
        if (strcmp(ggml.op_name(node->op), views[view]) == 0) return true;
    }
    return false;
}

// Runs a split's nodes one at a time and waits for each, as the scheduler does for an evaluation callback.
static int step_through(struct pass *pass, void *backend, void *graph, int (*compute)(void *, void *)) {
    struct tensor **nodes = ggml.graph_nodes(graph);
    int count = ggml.graph_n_nodes(graph);
    int first = 0;
    pass->open_split->is_stepped = true;
    for (int place = 0; place < count; place++) {
        if (!computes_nothing(nodes[place]) || place == count - 1) {
            struct graph_storage view = ggml.graph_view(graph, first, place + 1);
            int status = compute(backend, &view);
            if (status != STATUS_SUCCESS) return status;
            ggml.backend_synchronize(backend);
            first = place + 1;
        }
        stamp(pass);
    }
    return STATUS_SUCCESS;
}

// These backends compute a node alike, whether or not they get the rest of its graph. Others need not: "Meta", which
// `-sm tensor` uses, sums its devices' partial results only between the nodes of one call. And a wait for "RPC" ends
// when the nodes are sent, so it would time nothing.
static bool is_safe_to_step(const char *backend) {
    static const char *const families[] = {"CUDA", "ROCm", "MUSA", "Vulkan"};
    for (size_t family = 0; family < COUNT_OF(families); family++) {
        if (strncmp(backend, families[family], strlen(families[family])) == 0) return true;
    }
    return false;
}

// BLAS runs its nodes one by one anyway, so stepping costs it nothing. A device is stepped only when llmtop asks.
static bool should_step(const struct pass *pass, const char *backend) {
    if (!ggml.graph_view || strcmp(backend, "CPU") == 0) return false;
    if (strcmp(backend, "BLAS") == 0) return true;
    if (!pass->is_stepped) return false;
    if (is_safe_to_step(backend)) return true;
    tell_once("Only local CUDA, ROCm, MUSA and Vulkan devices are stepped through, and none under -sm tensor.");
    return false;
}

HOOK int ggml_backend_graph_compute_async(void *backend, void *graph) {
    FIND_ORIGINAL(ggml_backend_graph_compute_async);
    if (!original) return STATUS_FAILED;
    struct pass *pass = is_measured ? current_pass : NULL;
    begin_stamps(NULL, NULL);  // An exception may have left the split before unfinished.
    if (!pass || pass->open_split) return original(backend, graph);
    const char *name = name_of_backend(backend);
    if (strcmp(name, "CPU") != 0) describe_device(backend, name);
    if (!open_split(pass, graph, name)) return original(backend, graph);
    bool is_stepped = should_step(pass, name);
    if (!is_stepped && pass->is_stamped && is_vulkan(name)) begin_stamps(backend, graph);
    int status = is_stepped ? step_through(pass, backend, graph, original) : original(backend, graph);
    end_stamps(pass->open_split->start);
    close_split(pass);
    return status;
}

HOOK int ggml_backend_sched_graph_compute_async(void *scheduler, void *graph) {
    FIND_ORIGINAL(ggml_backend_sched_graph_compute_async);
    if (!original) return STATUS_FAILED;
    if (!is_measured || !tensors_are_known(caller)) return original(scheduler, graph);
    struct pass *pass = begin_pass(scheduler, graph);
    current_pass = pass;
    is_in_scheduler = true;
    int status = original(scheduler, graph);
    is_in_scheduler = false;
    current_pass = NULL;
    if (pass) {
        end_pass(pass, graph, status);
    } else {
        ring_count_dropped_pass();
    }
    return status;
}

HOOK void ggml_backend_sched_reset(void *scheduler) {
    FIND_ORIGINAL(ggml_backend_sched_reset);
    scheduler_resets++;
    if (original) original(scheduler);
}
