// Computes small graphs with the real ggml on several threads, while it plays a good, an absent and a hostile reader.
#define _GNU_SOURCE
#include <assert.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "records.h"

#define THREADS 3
#define NODES 1000  // A pass then takes 8 kB of the ring.
#define GRAPHS 200  // enough for some to meet in the probe's table
#define PASSES 800  // for each thread in each round, which together overflow the ring

struct parameters {
    size_t size;
    void *memory;
    bool leaves_data_out;
};

void *ggml_init(struct parameters);
void ggml_free(void *context);
void *ggml_new_tensor_1d(void *context, int type, int64_t length);
void *ggml_dup(void *context, void *tensor);
void *ggml_new_graph(void *context);
void ggml_build_forward_expand(void *graph, void *tensor);
void *ggml_backend_cpu_init(void);
void ggml_backend_cpu_set_n_threads(void *backend, int threads);
int ggml_backend_graph_compute(void *backend, void *graph);
void ggml_backend_free(void *backend);

static _Atomic int working;

static void compute_graph(int nodes, intptr_t passes) {
    void *context = ggml_init((struct parameters){.size = 4 << 20});
    void *tensor = ggml_new_tensor_1d(context, 0, 4);
    for (int node = 0; node < nodes; node++) tensor = ggml_dup(context, tensor);
    void *graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, tensor);
    void *backend = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(backend, 1);
    for (intptr_t pass = 0; pass < passes; pass++) assert(ggml_backend_graph_compute(backend, graph) == 0);
    ggml_backend_free(backend);
    ggml_free(context);
}

static void *compute(void *passes) {
    compute_graph(NODES, (intptr_t)passes);
    working--;
    return NULL;
}

static struct ring_head *find_ring(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[4096];
    void *start = NULL;
    while (!start && fgets(line, sizeof line, maps)) {
        if (strstr(line, "memfd:llmtop-probe")) sscanf(line, "%p", &start);
    }
    fclose(maps);
    return start;
}

static int count_ring_descriptors(void) {
    int count = 0;
    for (int file = 0; file < 64; file++) count += fcntl(file, F_GET_SEALS) > F_SEAL_SEAL;
    return count;
}

// Takes all records, and counts those of one kind.
static uint64_t drain_counting(struct ring_head *ring, enum record_kind kind) {
    const char *records = (char *)ring + RING_HEAD_BYTES;
    uint64_t count = 0;
    uint64_t end = ring->written;
    uint64_t place = ring->read;
    while (place < end) {
        struct record_head head;
        for (size_t byte = 0; byte < sizeof head; byte++) ((char *)&head)[byte] = records[place++ % RING_CAPACITY];
        assert(head.kind >= RECORD_GAP && head.kind <= RECORD_SAMPLER_RETIRED);
        if (head.kind == kind) count++;
        place += head.size;
    }
    assert(place == end);
    ring->read = end;
    return count;
}

static uint64_t drain(struct ring_head *ring) {
    return drain_counting(ring, RECORD_PASS);
}

enum reader { ABSENT, GOOD, HOSTILE };

static uint64_t run_round(struct ring_head *ring, enum reader reader) {
    pthread_t threads[THREADS];
    uint64_t passes = 0;
    working = THREADS;
    for (int thread = 0; thread < THREADS; thread++) pthread_create(&threads[thread], NULL, compute, (void *)PASSES);
    for (uint64_t noise = 1; working; noise = noise * 6364136223846793005u + 1) {
        if (reader == GOOD) passes += drain(ring);
        if (reader == HOSTILE) {
            ring->read = ring->written - noise % (2 * RING_CAPACITY);
            ring->written = noise;
            ring->epoch = noise;
            ring->step_every = noise;
        }
        usleep(2000);
    }
    for (int thread = 0; thread < THREADS; thread++) pthread_join(threads[thread], NULL);
    return reader == HOSTILE ? 0 : passes + drain(ring);
}

int main(void) {
    assert(!find_ring());
    compute((void *)1);
    struct ring_head *ring = find_ring();
    assert(ring && drain(ring) == 1);

    for (int round = 0; round < 2; round++) {
        for (int nodes = 1; nodes <= GRAPHS; nodes++) compute_graph(nodes, 1);
        assert(drain_counting(ring, RECORD_GRAPH) == (round == 0 ? GRAPHS : 0));
    }

    uint64_t seen = run_round(ring, ABSENT);
    assert(ring->dropped_passes > 0 && seen + ring->dropped_passes == THREADS * PASSES);
    seen += run_round(ring, GOOD);
    assert(ring->written > RING_CAPACITY && seen + ring->dropped_passes == 2 * THREADS * PASSES);

    assert(count_ring_descriptors() == 1);
    pid_t child = fork();
    if (child == 0) {
        assert(!find_ring() && count_ring_descriptors() == 0);
        compute((void *)5);
        _exit(drain(find_ring()) == 5 ? 0 : 1);
    }
    int status;
    assert(waitpid(child, &status, 0) == child && status == 0 && drain(ring) == 0);

    run_round(ring, HOSTILE);
    return 0;
}
