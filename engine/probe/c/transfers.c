// Times the waits for devices, and the copies to and from them.
//
// A device's split returns at once, and its time shows in the next wait or copy. These hooks add no wait of their own.
#include "probe.h"

#define SHORTEST_WAIT_NS 5000  // Programs often wait for a device that has long been idle.

static bool is_a_device(const char *backend) {
    return backend[0] && strcmp(backend, "CPU") != 0 && strcmp(backend, "BLAS") != 0;
}

static void write_wait(const char *backend, uint64_t start) {
    struct transfer_record wait = {.start = start, .end = now()};
    if (wait.end - start < SHORTEST_WAIT_NS || !is_a_device(backend) || !ring_wants_more()) return;
    COPY_TEXT(wait.source, backend);
    WRITE(RECORD_TRANSFER, WHOLE(wait));
}

// A NULL tensor stands for the program's own memory.
static const char *place_of(const struct tensor *tensor) {
    void *buffer = !tensor ? NULL : tensor->view_src ? tensor->view_src->buffer : tensor->buffer;
    return !buffer || ggml.backend_buffer_is_host(buffer) ? "CPU" : name_of_buffer(buffer);
}

static void write_copy(const struct tensor *source, const struct tensor *target, size_t size, uint64_t start) {
    struct transfer_record copy = {.start = start, .end = now(), .size = size};
    COPY_TEXT(copy.source, place_of(source));
    COPY_TEXT(copy.target, place_of(target));
    bool involves_a_device = is_a_device(copy.source) || is_a_device(copy.target);
    if (involves_a_device && ring_wants_more()) WRITE(RECORD_TRANSFER, WHOLE(copy));
}

// Loading a model copies too. Only a thread that has run a split is timed, and it has passed the check of layouts.
static bool is_computing_thread(void) {
    return latest_backend()[0] != '\0';
}

HOOK void ggml_backend_synchronize(void *backend) {
    FIND_ORIGINAL(ggml_backend_synchronize);
    if (!original) return;
    uint64_t start = now();
    original(backend);
    if (!is_measured || !ring_is_open() || !tensors_are_known(caller)) return;
    collect_stamps(backend);
    write_wait(name_of_backend(backend), start);
}

// An event does not tell its backend, so each thread remembers where it recorded its latest events.
static _Thread_local struct recorded_event {
    void *event;
    char backend[32];
} recorded_events[64];

static struct recorded_event *place_of_event(void *event) {
    return &recorded_events[mix(0, (uintptr_t)event) % COUNT_OF(recorded_events)];
}

HOOK void ggml_backend_event_record(void *event, void *backend) {
    FIND_ORIGINAL(ggml_backend_event_record);
    if (!original) return;
    original(event, backend);
    if (!is_measured || !is_computing_thread()) return;
    struct recorded_event *recorded = place_of_event(event);
    *recorded = (struct recorded_event){.event = event};
    COPY_TEXT(recorded->backend, name_of_backend(backend));
}

HOOK void ggml_backend_event_synchronize(void *event) {
    FIND_ORIGINAL(ggml_backend_event_synchronize);
    if (!original) return;
    uint64_t start = now();
    original(event);
    const struct recorded_event *recorded = place_of_event(event);
    if (is_measured) write_wait(recorded->event == event ? recorded->backend : latest_backend(), start);
}

HOOK void ggml_backend_tensor_copy(struct tensor *source, struct tensor *target) {
    FIND_ORIGINAL(ggml_backend_tensor_copy);
    if (!original) return;
    uint64_t start = now();
    original(source, target);
    if (is_measured && is_computing_thread()) write_copy(source, target, ggml.nbytes(source), start);
}

HOOK void ggml_backend_tensor_get_async(void *backend, struct tensor *tensor, void *data, size_t offset, size_t size) {
    FIND_ORIGINAL(ggml_backend_tensor_get_async);
    if (!original) return;
    uint64_t start = now();
    original(backend, tensor, data, offset, size);
    if (is_measured && is_computing_thread()) write_copy(tensor, NULL, size, start);
}

HOOK void ggml_backend_tensor_set_async(void *backend, struct tensor *tensor, void *data, size_t offset, size_t size) {
    FIND_ORIGINAL(ggml_backend_tensor_set_async);
    if (!original) return;
    uint64_t start = now();
    original(backend, tensor, data, offset, size);
    if (is_measured && is_computing_thread()) write_copy(NULL, tensor, size, start);
}
