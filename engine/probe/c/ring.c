// The bounded buffer between the probe and llmtop.
//
// It is an anonymous file in memory. So a full disk cannot affect it, it vanishes with its last user, and only those
// who may inspect this process can open it. Its size is sealed, so nobody can make a write to it fault.
#include "probe.h"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define RING_BYTES (RING_HEAD_BYTES + RING_CAPACITY)
#define LOCK_ATTEMPTS 64

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ring_head *_Atomic ring;
static _Atomic bool has_gap;
static _Atomic uint64_t described[1024];  // A collision only has something described twice.

// These are guarded by the lock. The probe keeps its own count of bytes, since the reader could overwrite the ring's.
static bool was_tried;
static uint64_t written;

// Writers hold the lock for one copy. If its holder is not running, the others drop their records.
static bool try_lock(void) {
    for (int attempt = 0; attempt < LOCK_ATTEMPTS; attempt++) {
        if (pthread_mutex_trylock(&lock) == 0) return true;
        sched_yield();
    }
    return false;
}

// Sends the ring to `llmtop run`, which can then read it even after this process has ended.
static void announce(int file) {
    const char *path = getenv("LLMTOP_PROBE_SOCKET");
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    struct stat status;
    if (!path || strlen(path) >= sizeof address.sun_path) return;
    if (lstat(path, &status) != 0 || status.st_uid != geteuid()) return;
    COPY_TEXT(address.sun_path, path);

    union {
        struct cmsghdr head;
        char bytes[CMSG_SPACE(sizeof file)];
    } control = {.head = {.cmsg_len = CMSG_LEN(sizeof file), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.head), &file, sizeof file);
    int32_t pid = getpid();
    struct iovec body = {&pid, sizeof pid};
    struct msghdr message = {
        .msg_name = &address,
        .msg_namelen = sizeof address,
        .msg_iov = &body,
        .msg_iovlen = 1,
        .msg_control = &control,
        .msg_controllen = sizeof control,
    };
    int sender = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (sender < 0) return;
    sendmsg(sender, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    close(sender);
}

// The child of a fork must not write to its parent's ring. It makes its own if it ever computes.
static void start_again_in_child(void) {
    struct ring_head *inherited = atomic_exchange(&ring, NULL);
    if (inherited) munmap(inherited, RING_BYTES);
    pthread_mutex_init(&lock, NULL);
    was_tried = false;
    has_gap = false;
    written = 0;
    for (size_t slot = 0; slot < COUNT_OF(described); slot++) described[slot] = 0;
}

static bool may_make_a_file_this_large(void) {
    struct rlimit limit;  // Going past it would raise SIGXFSZ.
    return getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur >= RING_BYTES;
}

static void create_ring(void) {
    static bool watches_forks;
    if (!watches_forks) watches_forks = pthread_atfork(NULL, NULL, start_again_in_child) == 0;
    if (!watches_forks || !may_make_a_file_this_large()) return;
    int file = memfd_create("llmtop-probe", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (file < 0) return;
    bool is_sized = fchmod(file, S_IRUSR | S_IWUSR) == 0 && ftruncate(file, RING_BYTES) == 0;
    bool is_sealed = is_sized && fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0;
    void *memory = is_sealed ? mmap(NULL, RING_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : MAP_FAILED;
    if (memory == MAP_FAILED) {
        close(file);
        return;
    }
    // The file stays open, because `llmtop attach` finds it among this process's descriptors.
    ((struct ring_head *)memory)->magic = RING_MAGIC;
    ring = memory;
    announce(file);
}

static struct ring_head *open_ring(void) {
    if (!ring && try_lock()) {
        if (!was_tried) create_ring();
        was_tried = true;
        pthread_mutex_unlock(&lock);
    }
    return ring;
}

static uint64_t free_bytes(struct ring_head *head, uint64_t end) {
    uint64_t used = end - head->read;
    return used > RING_CAPACITY ? 0 : RING_CAPACITY - used;
}

static void append(struct ring_head *head, const void *data, size_t size) {
    char *records = (char *)head + RING_HEAD_BYTES;
    size_t offset = written % RING_CAPACITY;
    size_t before_the_end = size < RING_CAPACITY - offset ? size : RING_CAPACITY - offset;
    if (size == 0) return;
    memcpy(records + offset, data, before_the_end);
    memcpy(records, (const char *)data + before_the_end, size - before_the_end);
    written += size;
}

bool ring_write(enum record_kind kind, const struct piece *pieces, size_t count) {
    struct ring_head *head = open_ring();
    if (!head || !try_lock()) {
        has_gap = true;
        return false;
    }
    size_t size = 0;
    for (size_t piece = 0; piece < count; piece++) size += pieces[piece].size;
    bool fits = size + 2 * sizeof(struct record_head) <= free_bytes(head, written);
    if (fits) {
        struct record_head gap = {RECORD_GAP, 0};
        struct record_head record = {kind, (uint32_t)size};
        if (atomic_exchange(&has_gap, false)) append(head, &gap, sizeof gap);
        append(head, &record, sizeof record);
        for (size_t piece = 0; piece < count; piece++) append(head, pieces[piece].data, pieces[piece].size);
        head->written = written;  // The reader sees whole records only.
    } else {
        has_gap = true;
    }
    pthread_mutex_unlock(&lock);
    return fits;
}

bool ring_is_open(void) {
    return ring != NULL;
}

bool ring_wants_more(void) {
    struct ring_head *head = open_ring();
    bool has_room = head && free_bytes(head, head->written) >= SPARE_BYTES;
    if (!has_room) has_gap = true;
    return has_room;
}

void ring_count_dropped_pass(void) {
    struct ring_head *head = ring;
    if (head) head->dropped_passes++;
    has_gap = true;
}

uint64_t ring_step_every(void) {
    struct ring_head *head = ring;
    uint64_t every = head ? head->step_every : 0;
    return every > 0 && now() < head->step_until ? every : 0;
}

static _Atomic uint64_t *slot_of(uint64_t key) {
    return &described[mix(0, key) % COUNT_OF(described)];
}

static uint64_t mark_of(uint64_t key) {
    struct ring_head *head = ring;
    return mix(mix(1, key), head ? head->epoch : 0);
}

bool reader_knows(uint64_t key) {
    return *slot_of(key) == mark_of(key);
}

void reader_learns(uint64_t key) {
    *slot_of(key) = mark_of(key);
}

void reader_forgets(uint64_t key) {
    *slot_of(key) = 0;
}

void tell_once(const char *sentence) {
    uint64_t key = (uintptr_t)sentence;
    if (!reader_knows(key) && WRITE(RECORD_NOTICE, {sentence, strlen(sentence)})) reader_learns(key);
}
