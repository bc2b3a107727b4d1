// Tells llmtop what each device is.
#include "probe.h"

bool is_remote(const char *name) {
    return strncmp(name, "RPC", strlen("RPC")) == 0;
}

// Each RPC server counts its own devices, so the backends and buffers of two servers are both called "RPC0[address]".
// Only their devices are numbered throughout, as --device has them.
const char *name_of_backend(void *backend) {
    const char *name = ggml.backend_name(backend);
    void *device = ggml.backend_dev_name && is_remote(name) ? ggml.backend_get_device(backend) : NULL;
    return device ? ggml.backend_dev_name(device) : name;
}

const char *name_of_buffer(void *buffer) {
    const char *name = ggml.backend_buffer_name(buffer);
    if (!ggml.backend_dev_name || !is_remote(name)) return name;
    void *device = ggml.backend_buft_get_device(ggml.backend_buffer_get_type(buffer));
    return device ? ggml.backend_dev_name(device) : name;
}

bool is_vulkan(const char *name) {
    return strncmp(name, "Vulkan", strlen("Vulkan")) == 0;
}

void describe_device(void *backend, const char *name) {
    uint64_t key = mix(RECORD_DEVICE, (uintptr_t)backend);
    if (reader_knows(key)) return;
    struct device_record record = {0};
    COPY_TEXT(record.name, name);
    void *device = ggml.backend_dev_name ? ggml.backend_get_device(backend) : NULL;
    if (device) COPY_TEXT(record.description, ggml.backend_dev_description(device));
    // Vulkan reads its capacity from the driver's tables. RPC would ask over the network, and CUDA may abort.
    if (device && is_vulkan(name)) {
        size_t free_bytes = 0;
        size_t total_bytes = 0;
        ggml.backend_dev_memory(device, &free_bytes, &total_bytes);
        record.total_bytes = total_bytes;
    }
    if (WRITE(RECORD_DEVICE, WHOLE(record))) reader_learns(key);
}
