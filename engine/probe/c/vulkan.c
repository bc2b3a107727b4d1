// Has a Vulkan device write a timestamp after each kernel, and reads those once the program has waited for it anyway.
//
// ggml looks Vulkan's functions up through vkGetInstanceProcAddr, so that is the one door. Its backend calls
// ggml_is_empty on each node before it records the node's kernels, and passes over the nodes that it has fused with
// it. The graph, its fusion and its submissions stay as they are.
#include "probe.h"
#include "vulkan_api.h"

#include <dlfcn.h>

#define MOST_DEVICES 16
#define MOST_FAMILIES 32
#define MOST_POOLS 32
#define QUERIES 16384  // in a pool; enough for some dozens of passes that nobody has waited for
#define QUERIES_IN_A_RESET 256
#define MOST_SPLITS 1024
#define LONGEST_FUSION 64  // nodes
#define NO_NODE (-1)

struct device {
    void *_Atomic key;  // NULL for a free place
    void *handle;
    float tick_ns;
    uint64_t tick_mask;
};

// A pool belongs to one backend from its first stamp until the program has waited for that backend. Only one thread
// at a time may use a backend, so a pool needs no lock.
struct pool {
    void *_Atomic backend;
    struct device *_Atomic device;  // NULL until `handle` has been made
    uint64_t handle;
    uint32_t used;
    uint32_t reset;
    uint32_t splits;
    struct pool_contents {
        struct kernel kernels[QUERIES];  // one for each query
        uint64_t ticks[QUERIES];
        struct {
            uint64_t start;
            uint32_t first;
            uint32_t end;
        } splits[MOST_SPLITS];
    } *contents;
};

// The split whose commands this thread records.
static _Thread_local struct {
    void *backend;  // NULL if there is none
    struct tensor **nodes;
    int32_t count;
    int32_t node;    // whose kernels come next
    uint32_t first;  // query
    void *commands;  // that got the latest stamp
    struct pool *pool;
    bool has_failed;
} recording;

static struct vulkan_functions vulkan;
static struct device devices[MOST_DEVICES];
static struct pool pools[MOST_POOLS];

// Vulkan's loader puts the same pointer at the start of a device and of each of its command buffers.
static void *key_of(void *handle) {
    return *(void **)handle;
}

static struct device *device_of(void *handle) {
    for (size_t place = 0; place < MOST_DEVICES; place++) {
        if (devices[place].key == key_of(handle)) return &devices[place];
    }
    return NULL;
}

// Gives the bits that timestamps have on all of a new device's queues that compute.
static uint32_t valid_bits_of(void *card, const struct device_request *request) {
    struct queue_family families[MOST_FAMILIES];
    uint32_t count = MOST_FAMILIES;
    vulkan.vkGetPhysicalDeviceQueueFamilyProperties(card, &count, families);
    uint32_t bits = 64;
    for (uint32_t queue = 0; queue < request->queue_count; queue++) {
        uint32_t family = request->queues[queue].family;
        if (family >= count) return 0;
        bool computes = families[family].flags & VULKAN_QUEUE_COMPUTE;
        if (computes && families[family].valid_bits < bits) bits = families[family].valid_bits;
    }
    return bits;
}

static int32_t create_device(void *card, const struct device_request *request, const void *allocator, void **made) {
    int32_t result = vulkan.vkCreateDevice(card, request, allocator, made);
    if (result != VULKAN_SUCCESS) return result;
    struct card_properties properties = {0};
    vulkan.vkGetPhysicalDeviceProperties(card, &properties);
    uint32_t bits = valid_bits_of(card, request);
    if (bits == 0 || !(properties.tick_ns > 0)) return result;
    for (size_t place = 0; place < MOST_DEVICES; place++) {
        void *none = NULL;
        if (!atomic_compare_exchange_strong(&devices[place].key, &none, key_of(*made))) continue;
        devices[place].handle = *made;
        devices[place].tick_ns = properties.tick_ns;
        devices[place].tick_mask = UINT64_MAX >> (64 - bits);
        break;
    }
    return result;
}

static void release(struct pool *pool) {
    pool->used = pool->reset = pool->splits = 0;
    pool->backend = NULL;
}

static void destroy_device(void *handle, const void *allocator) {
    struct device *device = handle ? device_of(handle) : NULL;
    for (size_t place = 0; device && place < MOST_POOLS; place++) {
        if (pools[place].device != device) continue;
        vulkan.vkDestroyQueryPool(handle, pools[place].handle, NULL);
        pools[place].device = NULL;
        release(&pools[place]);
    }
    if (device) device->key = NULL;
    vulkan.vkDestroyDevice(handle, allocator);
}

static bool make_pool(struct pool *pool, struct device *device) {
    struct pool_request request = {
        .type = VULKAN_QUERY_POOL_CREATE_INFO, .query_type = VULKAN_QUERY_TIMESTAMP, .count = QUERIES};
    if (!pool->contents) pool->contents = malloc(sizeof *pool->contents);
    if (!pool->contents) return false;
    if (vulkan.vkCreateQueryPool(device->handle, &request, NULL, &pool->handle) != VULKAN_SUCCESS) return false;
    pool->device = device;
    return true;
}

// Gives the pool that a backend has, or else a free one of its device. Gives NULL if there is none.
static struct pool *pool_for(void *backend, struct device *device) {
    for (size_t place = 0; place < MOST_POOLS; place++) {
        if (pools[place].backend == backend) return pools[place].device == device ? &pools[place] : NULL;
    }
    for (size_t place = 0; place < MOST_POOLS; place++) {
        struct pool *pool = &pools[place];
        void *none = NULL;
        if (!atomic_compare_exchange_strong(&pool->backend, &none, backend)) continue;
        if (pool->device == device || (!pool->device && make_pool(pool, device))) return pool;
        pool->backend = NULL;
    }
    return NULL;
}

static void stamp(void *commands, int32_t node) {
    struct pool *pool = recording.pool;
    if (pool->used == QUERIES) recording.has_failed = true;
    if (recording.has_failed) return;
    if (pool->used == pool->reset) {
        vulkan.vkCmdResetQueryPool(commands, pool->handle, pool->reset, QUERIES_IN_A_RESET);
        pool->reset += QUERIES_IN_A_RESET;
    }
    vulkan.vkCmdWriteTimestamp(commands, VULKAN_STAGE_BOTTOM_OF_PIPE, pool->handle, pool->used);
    pool->contents->kernels[pool->used++] = (struct kernel){.node = node};
}

static bool may_stamp(void *commands) {
    if (!recording.backend || recording.has_failed || recording.node == NO_NODE) return false;
    if (commands == recording.commands) return true;
    struct device *device = device_of(commands);
    if (!device) tell_once("This Vulkan device has no timestamps, so its time is one stage.");
    if (device && !recording.pool) {
        recording.pool = pool_for(recording.backend, device);
        if (recording.pool) recording.first = recording.pool->used;
    }
    recording.has_failed = !device || !recording.pool || recording.pool->device != device;
    return !recording.has_failed;
}

// The device may have stood idle before a new command buffer, so that begins with a stamp of no node.
static void dispatch(void *commands, uint32_t x, uint32_t y, uint32_t z) {
    bool is_timed = may_stamp(commands);
    if (is_timed && commands != recording.commands) stamp(commands, NO_NODE);
    vulkan.vkCmdDispatch(commands, x, y, z);
    if (!is_timed) return;
    stamp(commands, recording.node);
    recording.commands = commands;
}

static int32_t end_commands(void *commands) {
    recording.commands = NULL;
    return vulkan.vkEndCommandBuffer(commands);
}

// The kernels of the node that has just been recorded stand for all nodes up to the next one.
static void move_to_node(int32_t next) {
    for (uint32_t query = recording.pool ? recording.pool->used : 0; query > recording.first; query--) {
        struct kernel *kernel = &recording.pool->contents->kernels[query - 1];
        if (kernel->nodes) break;
        kernel->nodes = next - recording.node;
    }
    recording.node = next;
}

// The backend also asks about a node's sources, and first about the last nodes. Neither moves the place forward.
HOOK bool ggml_is_empty(const struct tensor *tensor) {
    FIND_ORIGINAL(ggml_is_empty);
    if (recording.backend) {
        int32_t end = recording.node == NO_NODE ? 1 : recording.node + 1 + LONGEST_FUSION;
        for (int32_t next = recording.node + 1; next < end && next < recording.count; next++) {
            if (recording.nodes[next] != tensor) continue;
            move_to_node(next);
            break;
        }
    }
    return original && original(tensor);
}

void begin_stamps(void *backend, void *graph) {
    memset(&recording, 0, sizeof recording);
    if (!backend) return;
    recording.nodes = ggml.graph_nodes(graph);
    recording.count = ggml.graph_n_nodes(graph);
    recording.node = NO_NODE;
    recording.backend = backend;
}

void end_stamps(uint64_t split_start) {
    struct pool *pool = recording.pool;
    if (pool && !recording.has_failed && pool->splits < MOST_SPLITS) {
        move_to_node(recording.count);
        pool->contents->splits[pool->splits].start = split_start;
        pool->contents->splits[pool->splits].first = recording.first;
        pool->contents->splits[pool->splits++].end = pool->used;
    }
    memset(&recording, 0, sizeof recording);
}

// Without a flag to wait, this gives up at once if any stamp has not been written.
static void write_kernels(struct pool *pool) {
    struct pool_contents *contents = pool->contents;
    const struct device *device = pool->device;
    if (vulkan.vkGetQueryPoolResults(device->handle, pool->handle, 0, pool->used, sizeof contents->ticks,
                                     contents->ticks, sizeof(uint64_t), VULKAN_QUERY_RESULT_64_BIT) != VULKAN_SUCCESS) {
        return;
    }
    for (uint32_t query = 1; query < pool->used; query++) {
        uint64_t ticks = (contents->ticks[query] - contents->ticks[query - 1]) & device->tick_mask;
        bool is_earlier = ticks > device->tick_mask / 2;  // Kernels that run side by side may end in any order.
        if (is_earlier) contents->ticks[query] = contents->ticks[query - 1];
        contents->kernels[query].ns = is_earlier ? 0 : (uint64_t)((double)ticks * device->tick_ns);
    }
    for (uint32_t split = 0; split < pool->splits && ring_wants_more(); split++) {
        uint32_t first = contents->splits[split].first;
        size_t size = (contents->splits[split].end - first) * sizeof(struct kernel);
        WRITE(RECORD_KERNELS, WHOLE(contents->splits[split].start), {&contents->kernels[first], size});
    }
}

void collect_stamps(void *backend) {
    for (size_t place = 0; place < MOST_POOLS; place++) {
        struct pool *pool = &pools[place];
        if (pool->backend != backend || pool == recording.pool) continue;
        if (pool->splits) write_kernels(pool);
        release(pool);
    }
}

// A backend waits for its device as it is freed, and the next one may get its address.
HOOK void ggml_backend_free(void *backend) {
    FIND_ORIGINAL(ggml_backend_free);
    if (original) original(backend);
    for (size_t place = 0; backend && place < MOST_POOLS; place++) {
        if (pools[place].backend == backend) release(&pools[place]);
    }
}

static bool is_in_ggml(void *caller) {
    Dl_info place;
    const char *slash = dladdr(caller, &place) && place.dli_fname ? strrchr(place.dli_fname, '/') : NULL;
    return slash && strstr(slash, "ggml") != NULL;
}

#define FIND(name) ((vulkan.name = (__typeof__(vulkan.name))look_up(instance, #name)) != NULL)

// Only the first instance is timed. Its functions must all be there.
static bool knows_functions_of(void *instance, void *(*look_up)(void *, const char *)) {
    static void *_Atomic first;
    static _Atomic bool has_all;
    void *none = NULL;
    if (atomic_compare_exchange_strong(&first, &none, instance)) {
        has_all = FIND(vkCreateDevice) && FIND(vkDestroyDevice) && FIND(vkCmdDispatch) && FIND(vkEndCommandBuffer) &&
                  FIND(vkGetPhysicalDeviceProperties) && FIND(vkGetPhysicalDeviceQueueFamilyProperties) &&
                  FIND(vkCreateQueryPool) && FIND(vkDestroyQueryPool) && FIND(vkCmdResetQueryPool) &&
                  FIND(vkCmdWriteTimestamp) && FIND(vkGetQueryPoolResults);
    }
    return has_all && first == instance;
}

// Any other user of Vulkan in the process gets the real functions.
HOOK void *vkGetInstanceProcAddr(void *instance, const char *name) {
    static const struct {
        const char *name;
        void *function;
    } wrappers[] = {
        {"vkCreateDevice", create_device},
        {"vkDestroyDevice", destroy_device},
        {"vkCmdDispatch", dispatch},
        {"vkEndCommandBuffer", end_commands},
    };
    FIND_ORIGINAL(vkGetInstanceProcAddr);
    if (!original) return NULL;
    for (size_t place = 0; instance && name && is_measured && place < COUNT_OF(wrappers); place++) {
        if (strcmp(name, wrappers[place].name) != 0) continue;
        if (is_in_ggml(caller) && knows_functions_of(instance, original)) return wrappers[place].function;
    }
    return original(instance, name);
}
