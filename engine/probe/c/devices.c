// Tells llmtop what each device is.
#include "probe.h"

// Vulkan reads its capacity from the driver's tables. RPC would ask over the network, and CUDA may abort on an error.
static bool is_safe_to_ask_for_memory(const char *name) {
    return strncmp(name, "Vulkan", strlen("Vulkan")) == 0;
}

void describe_device(void *backend, const char *name, void *caller) {
    uint64_t key = mix(RECORD_DEVICE, (uintptr_t)backend);
    if (reader_knows(key)) return;
    void *(*device_of)(void *) = (void *(*)(void *))find_symbol("ggml_backend_get_device", caller);
    const char *(*description_of)(void *) = (const char *(*)(void *))find_symbol("ggml_backend_dev_description", caller);
    void (*memory_of)(void *, size_t *, size_t *) =
        (void (*)(void *, size_t *, size_t *))find_symbol("ggml_backend_dev_memory", caller);

    struct device_record record = {0};
    COPY_TEXT(record.name, name);
    void *device = device_of ? device_of(backend) : NULL;
    if (device && description_of) COPY_TEXT(record.description, description_of(device));
    if (device && memory_of && is_safe_to_ask_for_memory(name)) {
        size_t free_bytes = 0;
        size_t total_bytes = 0;
        memory_of(device, &free_bytes, &total_bytes);
        record.total_bytes = total_bytes;
    }
    if (WRITE(RECORD_DEVICE, WHOLE(record))) reader_learns(key);
}
