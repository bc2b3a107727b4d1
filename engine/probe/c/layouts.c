// Checks the probe's idea of ggml's structs against the ggml in this process.
//
// The probe has no header of the target's. It lets ggml build a tiny graph through its own functions, and then looks
// whether each value stands where it expects. No tensor of the program is read before that has passed.
#include "probe.h"

struct ggml_functions ggml;

#define TOY_MEMORY_BYTES (256u << 10)
#define TYPE_F32 0
#define TYPE_F16 1
#define FLAG_OUTPUT 2

struct init_parameters {
    size_t size;
    void *memory;
    bool leaves_data_out;
};

static struct {
    void *(*init)(struct init_parameters);
    void (*free)(void *context);
    struct tensor *(*new_tensor_2d)(void *context, int type, int64_t columns, int64_t rows);
    struct tensor *(*mul_mat)(void *context, struct tensor *, struct tensor *);
    struct tensor *(*transpose)(void *context, struct tensor *);
    void (*set_output)(struct tensor *);
    const char *(*get_name)(const struct tensor *);
    void *(*get_data)(const struct tensor *);
    void *(*new_graph_custom)(void *context, size_t nodes, bool gradients);
    void (*build_forward_expand)(void *graph, struct tensor *);
} builder;

// Looks `ggml_NAME` up, and gives whether it exists.
#define FIND(table, name) ((table.name = (__typeof__(table.name))find_symbol("ggml_" #name, caller)) != NULL)

static bool find_functions(void *caller) {
    (void)FIND(ggml, graph_view);
    bool has_devices = FIND(ggml, backend_dev_description) && FIND(ggml, backend_dev_memory) &&
                       FIND(ggml, backend_get_device) && FIND(ggml, backend_buffer_get_type) &&
                       FIND(ggml, backend_buft_get_device);
    if (has_devices) (void)FIND(ggml, backend_dev_name);
    return FIND(ggml, graph_n_nodes) && FIND(ggml, graph_nodes) && FIND(ggml, op_name) && FIND(ggml, op_desc) &&
           FIND(ggml, type_name) && FIND(ggml, nbytes) && FIND(ggml, backend_name) &&
           FIND(ggml, backend_synchronize) && FIND(ggml, backend_buffer_name) &&
           FIND(ggml, backend_buffer_get_usage) && FIND(ggml, backend_buffer_get_size) &&
           FIND(ggml, backend_buffer_is_host) && FIND(builder, init) && FIND(builder, free) &&
           FIND(builder, new_tensor_2d) && FIND(builder, mul_mat) && FIND(builder, transpose) &&
           FIND(builder, set_output) && FIND(builder, get_name) && FIND(builder, get_data) &&
           FIND(builder, new_graph_custom) && FIND(builder, build_forward_expand);
}

// The graph of transpose(weights[32, 5] × inputs[32, 7]).
struct toy {
    void *context;
    void *graph;
    struct tensor *weights;
    struct tensor *inputs;
    struct tensor *product;
    struct tensor *view;
};

static bool build_toy(struct toy *toy) {
    toy->context = builder.init((struct init_parameters){.size = TOY_MEMORY_BYTES});
    if (!toy->context) return false;
    toy->weights = builder.new_tensor_2d(toy->context, TYPE_F16, 32, 5);
    toy->inputs = builder.new_tensor_2d(toy->context, TYPE_F32, 32, 7);
    toy->product = builder.mul_mat(toy->context, toy->weights, toy->inputs);
    toy->view = builder.transpose(toy->context, toy->product);
    toy->graph = builder.new_graph_custom(toy->context, 16, false);
    builder.build_forward_expand(toy->graph, toy->view);
    return true;
}

// `buffer` has no accessor. It is the only pointer that fits between `type` and `ne`, which are both checked.
static bool toy_looks_as_expected(const struct toy *toy) {
    const struct tensor *product = toy->product;
    if (builder.get_name(product) != product->name || builder.get_data(product) != product->data) return false;
    if (toy->weights->type != TYPE_F16 || product->type != TYPE_F32 || product->buffer) return false;
    if (product->ne[0] != 5 || product->ne[1] != 7 || product->ne[2] != 1 || product->ne[3] != 1) return false;
    if (product->src[0] != toy->weights || product->src[1] != toy->inputs || product->src[2]) return false;
    if (product->view_src || toy->view->view_src != product) return false;
    if (toy->weights->op != 0 || product->op <= 0 || toy->view->op <= product->op) return false;
    if (toy->weights->flags & FLAG_OUTPUT) return false;
    builder.set_output(toy->weights);
    return (toy->weights->flags & FLAG_OUTPUT) && strcmp(ggml.op_name(product->op), "MUL_MAT") == 0;
}

static bool check_tensors(void *caller) {
    struct toy toy;
    if (!find_functions(caller) || !build_toy(&toy)) return false;
    bool passed = toy_looks_as_expected(&toy);
    builder.free(toy.context);
    return passed;
}

bool tensors_are_known(void *caller) {
    static _Atomic int state;
    if (check_once(&state, check_tensors, caller)) return true;
    if (state == FAILED) tell_once("The probe does not know this version of ggml, so it times nothing. Update llmtop.");
    return false;
}

static bool never_abort(void *data) {
    (void)data;
    return false;
}

// A CPU backend of the probe's own is given a callback, and must hand it on to its plan.
static bool check_plans(void *caller) {
    struct {
        void *(*backend_cpu_init)(void);
        void (*backend_cpu_set_n_threads)(void *backend, int threads);
        void (*backend_cpu_set_abort_callback)(void *backend, bool (*callback)(void *), void *data);
        struct plan *(*backend_graph_plan_create)(void *backend, void *graph);
        void (*backend_graph_plan_free)(void *backend, struct plan *);
        void (*backend_free)(void *backend);
    } cpu;
    bool has_functions = FIND(cpu, backend_cpu_init) && FIND(cpu, backend_cpu_set_n_threads) &&
                         FIND(cpu, backend_cpu_set_abort_callback) && FIND(cpu, backend_graph_plan_create) &&
                         FIND(cpu, backend_graph_plan_free) && FIND(cpu, backend_free);
    struct toy toy;
    if (!has_functions || !build_toy(&toy)) return false;
    bool passed = false;
    void *backend = cpu.backend_cpu_init();
    if (backend) {
        cpu.backend_cpu_set_n_threads(backend, 3);
        cpu.backend_cpu_set_abort_callback(backend, never_abort, &toy);
        struct plan *plan = cpu.backend_graph_plan_create(backend, toy.graph);
        passed = plan && plan->threads == 3 && plan->abort_callback == never_abort && plan->abort_data == &toy;
        if (plan) cpu.backend_graph_plan_free(backend, plan);
        cpu.backend_free(backend);
    }
    builder.free(toy.context);
    return passed;
}

bool plans_are_known(void *caller) {
    static _Atomic int state;
    if (check_once(&state, check_plans, caller)) return true;
    if (state == FAILED) tell_once("The probe does not know this ggml's CPU backend, so it times only whole passes.");
    return false;
}

void describe_build(void *caller) {
    static const char *const features[] = {
        "avx", "avx2", "f16c", "fma", "avx_vnni", "avx512", "avx512_vnni", "neon", "dotprod", "matmul_int8", "sve",
    };
    uint64_t key = (uintptr_t)features;
    if (reader_knows(key)) return;
    char lines[512];
    const char *(*version)(void) = (const char *(*)(void))find_symbol("ggml_version", caller);
    const char *number = version ? version() : NULL;  // Ollama's ggml has the function, and gives NULL.
    int length = snprintf(lines, sizeof lines, "version=%.40s\n", number ? number : "");
    for (size_t feature = 0; feature < COUNT_OF(features); feature++) {
        char name[64];
        snprintf(name, sizeof name, "ggml_cpu_has_%s", features[feature]);
        int (*has)(void) = (int (*)(void))find_symbol(name, caller);
        if (has) length += snprintf(lines + length, sizeof lines - length, "%s=%d\n", features[feature], has() != 0);
    }
    if (WRITE(RECORD_BUILD, {lines, (size_t)length})) reader_learns(key);
}
