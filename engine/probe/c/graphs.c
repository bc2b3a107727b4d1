// Recognises graphs, and describes each structure to llmtop once.
#include "probe.h"

#define OP_NONE 0
#define FLAG_COMPUTE 16
#define USAGE_WEIGHTS 1
#define MOST_TENSORS 40000  // Their description must fit into the ring.
#define SLOTS 131072        // a power of two, and over twice as many

static uint32_t rows_of(const struct tensor *tensor) {
    return (uint32_t)(tensor->ne[1] * tensor->ne[2] * tensor->ne[3]);
}

static bool has_op(const struct tensor *tensor, const char *name) {
    return strcmp(ggml.op_name(tensor->op), name) == 0;
}

// Shapes are left out of the id, apart from whether a node is empty. So a new batch size or cache length needs no new
// description. The address of a weight tells models apart, and a node's buffer tells where it runs. A context
// with other settings may get the addresses of one that was freed, so each free changes all ids.
struct outline outline_of(void *graph) {
    struct tensor **nodes = ggml.graph_nodes(graph);
    int count = ggml.graph_n_nodes(graph);
    struct outline outline = {.id = mix(freed_contexts(), (uint64_t)count), .rope_node = -1};
    bool has_product = false;
    for (int place = 0; place < count; place++) {
        const struct tensor *node = nodes[place];
        uint64_t kind = (uint64_t)node->op << 8 | (node->flags & FLAG_COMPUTE) | (rows_of(node) == 0);
        outline.id = mix(mix(outline.id, kind), (uintptr_t)node->buffer);
        if (!has_product && has_op(node, "MUL_MAT") && node->src[0]->op == OP_NONE) {
            has_product = true;
            outline.id = mix(mix(outline.id, (uintptr_t)node->src[0]->data), (uint64_t)node->src[0]->type);
            outline.tokens = rows_of(node);
        }
        if (outline.rope_node < 0 && has_op(node, "ROPE")) outline.rope_node = place;
    }
    if (count > 0) outline.outputs = rows_of(nodes[count - 1]);
    return outline;
}

// Returns the numbers that are a node's second source, or NULL. They must be read before the pass reuses their memory.
static const int32_t *input_of(const struct tensor *node, const char *op, uint32_t count) {
    const struct tensor *input = has_op(node, op) ? node->src[1] : NULL;
    if (!input || input->op != OP_NONE || !input->data || !input->buffer) return NULL;
    if (strchr(input->name, '#')) return NULL;  // The scheduler has not filled its own copy yet.
    if (!ggml.backend_buffer_is_host(input->buffer) || strcmp(ggml.type_name(input->type), "i32") != 0) return NULL;
    return input->ne[0] < count ? NULL : input->data;
}

// A pass of text begins by looking its tokens up.
const int32_t *read_tokens(void *graph, const struct outline *outline) {
    return ggml.graph_n_nodes(graph) > 0 ? input_of(ggml.graph_nodes(graph)[0], "GET_ROWS", outline->tokens) : NULL;
}

// RoPE reads each token's position.
uint32_t read_positions(void *graph, const struct outline *outline, struct span *spans) {
    if (outline->rope_node < 0 || outline->rope_node >= ggml.graph_n_nodes(graph)) return 0;
    const int32_t *positions = input_of(ggml.graph_nodes(graph)[outline->rope_node], "ROPE", outline->tokens);
    if (!positions) return 0;
    uint32_t count = 0;
    for (uint32_t token = 0; token < outline->tokens; token++) {
        if (token == 0 || positions[token] != (int64_t)positions[token - 1] + 1) {
            spans[count++] = (struct span){.sequence = -1, .position = positions[token]};
        }
        spans[count - 1].tokens++;
    }
    return count;
}

// Numbers tensors in the order in which they are first met.
struct numbering {
    int32_t count;
    bool is_too_large;
    const struct tensor *tensors[MOST_TENSORS];
    int32_t slots[SLOTS];  // a hash table of numbers plus one
};

static int32_t number_of(struct numbering *numbering, const struct tensor *tensor) {
    if (!tensor) return -1;
    size_t slot = mix(0, (uintptr_t)tensor) % SLOTS;
    while (numbering->slots[slot]) {
        int32_t number = numbering->slots[slot] - 1;
        if (numbering->tensors[number] == tensor) return number;
        slot = (slot + 1) % SLOTS;
    }
    if (numbering->count == MOST_TENSORS) {
        numbering->is_too_large = true;
        return -1;
    }
    numbering->tensors[numbering->count++] = tensor;
    numbering->slots[slot] = numbering->count;
    return numbering->count - 1;
}

static void describe_tensor(struct tensor_record *record, struct numbering *numbering, const struct tensor *tensor) {
    memcpy(record->shape, tensor->ne, sizeof record->shape);
    record->size = ggml.nbytes(tensor);
    for (size_t source = 0; source < COUNT_OF(tensor->src); source++) {
        record->sources[source] = number_of(numbering, tensor->src[source]);
    }
    record->view_of = number_of(numbering, tensor->view_src);
    record->flags = tensor->flags;
    record->is_host = true;
    COPY_TEXT(record->name, tensor->name);
    COPY_TEXT(record->op, ggml.op_desc(tensor));
    COPY_TEXT(record->type, ggml.type_name(tensor->type));
    if (!tensor->buffer) return;
    record->buffer = (uintptr_t)tensor->buffer;
    record->buffer_size = ggml.backend_buffer_get_size(tensor->buffer);
    record->is_host = ggml.backend_buffer_is_host(tensor->buffer);
    record->buffer_usage = ggml.backend_buffer_get_usage(tensor->buffer);
    COPY_TEXT(record->buffer_name, name_of_buffer(tensor->buffer));
}

// Reads a hexadecimal number, and moves past it and the character after it.
static uintptr_t take_address(const char **text) {
    static const char digits[] = "0123456789abcdef";
    uintptr_t address = 0;
    for (const char *digit; **text && (digit = strchr(digits, *(*text)++));) address = 16 * address + (digit - digits);
    return address;
}

// Finds the file that one of the weights is mapped from. Weights that were read into memory have none.
static void find_model_file(struct graph_record *graph, const struct numbering *numbering,
                            const struct tensor_record *records) {
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps) return;
    char *line = NULL;
    size_t room = 0;
    while (!graph->path[0] && getline(&line, &room, maps) > 0) {
        // A line reads: START-END PERMISSIONS OFFSET DEVICE INODE PATH
        char *path = strchr(line, '/');
        if (!path) continue;
        const char *permissions = line;
        uintptr_t start = take_address(&permissions);
        uintptr_t end = take_address(&permissions);
        if (permissions[1] == 'w') continue;
        path[strcspn(path, "\n")] = '\0';
        for (int32_t number = 0; number < numbering->count && !graph->path[0]; number++) {
            uintptr_t data = (uintptr_t)numbering->tensors[number]->data;
            bool is_weight = records[number].buffer_usage == USAGE_WEIGHTS && records[number].is_host;
            if (is_weight && start <= data && data < end) COPY_TEXT(graph->path, path);
        }
    }
    free(line);
    fclose(maps);
}

bool describe_graph(void *graph, uint64_t id) {
    if (reader_knows(id)) return true;
    // Only the pages that are used of these are ever touched.
    struct numbering *numbering = calloc(1, sizeof *numbering);
    struct tensor_record *records = calloc(MOST_TENSORS, sizeof *records);
    struct graph_record *head = calloc(1, sizeof *head);
    bool is_described = false;
    if (numbering && records && head) {
        struct tensor **nodes = ggml.graph_nodes(graph);
        int count = ggml.graph_n_nodes(graph);
        for (int place = 0; place < count; place++) number_of(numbering, nodes[place]);
        bool nodes_are_distinct = numbering->count == count;
        // The count grows meanwhile, as each tensor's sources get their numbers.
        for (int32_t number = 0; number < numbering->count; number++) {
            describe_tensor(&records[number], numbering, numbering->tensors[number]);
        }
        head->id = id;
        head->nodes = (uint32_t)count;
        head->tensors = (uint32_t)numbering->count;
        if (numbering->is_too_large || !nodes_are_distinct) {
            head->nodes = 0;  // llmtop then times its passes as wholes.
            head->tensors = 0;
        }
        find_model_file(head, numbering, records);
        is_described = WRITE(RECORD_GRAPH, {head, sizeof *head}, {records, head->tensors * sizeof *records});
    }
    free(numbering);
    free(records);
    free(head);
    if (is_described) reader_learns(id);
    return is_described;
}
