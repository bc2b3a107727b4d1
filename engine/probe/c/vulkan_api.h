// As much of Vulkan's interface as the probe uses, so that it compiles without Vulkan's headers.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    VULKAN_SUCCESS = 0,
    VULKAN_QUERY_POOL_CREATE_INFO = 11,
    VULKAN_QUERY_TIMESTAMP = 2,
    VULKAN_QUERY_RESULT_64_BIT = 1,
    VULKAN_QUEUE_COMPUTE = 2,
    VULKAN_STAGE_BOTTOM_OF_PIPE = 0x2000,
};

// VkDeviceQueueCreateInfo
struct queue_request {
    int32_t type;
    const void *next;
    uint32_t flags;
    uint32_t family;
    uint32_t count;
    const float *priorities;
};

// The start of VkDeviceCreateInfo
struct device_request {
    int32_t type;
    const void *next;
    uint32_t flags;
    uint32_t queue_count;
    const struct queue_request *queues;
};

// VkQueueFamilyProperties
struct queue_family {
    uint32_t flags;
    uint32_t count;
    uint32_t valid_bits;  // of a timestamp; 0 if it has none
    uint32_t granularity[3];
};

// VkPhysicalDeviceProperties, of which only limits.timestampPeriod is read
struct card_properties {
    uint64_t before[90];
    float tick_ns;
    uint32_t after[25];
};

// VkQueryPoolCreateInfo
struct pool_request {
    int32_t type;
    const void *next;
    uint32_t flags;
    int32_t query_type;
    uint32_t count;
    uint32_t statistics;
};

// Each has the name that it is looked up by.
struct vulkan_functions {
    int32_t (*vkCreateDevice)(void *card, const struct device_request *, const void *allocator, void **device);
    void (*vkDestroyDevice)(void *device, const void *allocator);
    void (*vkCmdDispatch)(void *commands, uint32_t x, uint32_t y, uint32_t z);
    int32_t (*vkEndCommandBuffer)(void *commands);
    void (*vkGetPhysicalDeviceProperties)(void *card, struct card_properties *);
    void (*vkGetPhysicalDeviceQueueFamilyProperties)(void *card, uint32_t *count, struct queue_family *);
    int32_t (*vkCreateQueryPool)(void *device, const struct pool_request *, const void *allocator, uint64_t *pool);
    void (*vkDestroyQueryPool)(void *device, uint64_t pool, const void *allocator);
    void (*vkCmdResetQueryPool)(void *commands, uint64_t pool, uint32_t first, uint32_t count);
    void (*vkCmdWriteTimestamp)(void *commands, uint32_t stage, uint64_t pool, uint32_t query);
    int32_t (*vkGetQueryPoolResults)(void *device, uint64_t pool, uint32_t first, uint32_t count, size_t size,
                                     void *results, uint64_t stride, uint32_t flags);
};
