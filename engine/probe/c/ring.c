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
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#define RING_BYTES (RING_HEAD_BYTES + RING_CAPACITY)
#define LOCK_ATTEMPTS 64
#define MARKS_IN_A_BUCKET 16

#ifdef __GLIBC__
// glibc's pthread_atfork is a wrapper in its static part, which the probe is not linked with.
int __register_atfork(void (*prepare)(void), void (*parent)(void), void (*child)(void), void *library);
#define pthread_atfork(prepare, parent, child) __register_atfork(prepare, parent, child, NULL)
#endif

// The marks of descriptions that the reader has had. In a full bucket, a new one takes the place of the oldest.
struct bucket {
    _Atomic uint64_t marks[MARKS_IN_A_BUCKET];
    _Atomic size_t added;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ring_head *_Atomic ring;
static _Atomic bool has_gap;
static struct bucket described[256];

// These are guarded by the lock. The probe keeps its own count of bytes, since the reader could overwrite the ring's.
static bool was_tried;
static uint64_t written;
static int ring_file = -1;
static struct stat ring_status;

// This is lstat, or fstat if the path is empty. glibc exports neither before 2.33.
static bool read_status(int file, const char *path, struct stat *status) {
    return syscall(SYS_newfstatat, file, path, status, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH) == 0;
}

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
    if (!read_status(AT_FDCWD, path, &status) || status.st_uid != geteuid()) return;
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

// The program may have closed the descriptor, and have got its number again for a file of its own.
static void close_ring_file(void) {
    struct stat status;
    bool is_open = ring_file >= 0 && read_status(ring_file, "", &status);
    if (is_open && status.st_dev == ring_status.st_dev && status.st_ino == ring_status.st_ino) close(ring_file);
    ring_file = -1;
}

// The child of a fork must neither write to its parent's ring nor keep it alive. It makes its own if it ever computes.
static void start_again_in_child(void) {
    struct ring_head *inherited = atomic_exchange(&ring, NULL);
    if (inherited) munmap(inherited, RING_BYTES);
    close_ring_file();
    pthread_mutex_init(&lock, NULL);
    was_tried = false;
    has_gap = false;
    written = 0;
    memset(described, 0, sizeof described);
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
    if (read_status(file, "", &ring_status)) ring_file = file;
    bool is_sized = fchmod(file, S_IRUSR | S_IWUSR) == 0 && ftruncate(file, RING_BYTES) == 0;
    bool is_sealed = is_sized && fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0;
    void *memory = is_sealed ? mmap(NULL, RING_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : MAP_FAILED;
    if (memory == MAP_FAILED) {
        close(file);
        ring_file = -1;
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
    bool is_needed = kind != RECORD_PROMPT && kind != RECORD_KERNELS;  // A request is still followed without these.
    if (!head || !try_lock()) {
        if (is_needed) has_gap = true;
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
    } else if (is_needed) {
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

uint64_t ring_stamp_every(void) {
    struct ring_head *head = ring;
    return head ? head->stamp_every : 0;
}

bool ring_wants_text(void) {
    struct ring_head *head = ring;
    return head && now() < head->text_until;
}

static struct bucket *bucket_of(uint64_t key) {
    return &described[mix(0, key) % COUNT_OF(described)];
}

static uint64_t mark_of(uint64_t key) {
    struct ring_head *head = ring;
    return mix(mix(1, key), head ? head->epoch : 0);
}

static _Atomic uint64_t *find_mark(uint64_t key) {
    struct bucket *bucket = bucket_of(key);
    uint64_t mark = mark_of(key);
    for (size_t place = 0; place < MARKS_IN_A_BUCKET; place++) {
        if (bucket->marks[place] == mark) return &bucket->marks[place];
    }
    return NULL;
}

bool reader_knows(uint64_t key) {
    return find_mark(key) != NULL;
}

void reader_learns(uint64_t key) {
    struct bucket *bucket = bucket_of(key);
    bucket->marks[bucket->added++ % MARKS_IN_A_BUCKET] = mark_of(key);
}

// Two threads may each have added the mark.
void reader_forgets(uint64_t key) {
    for (size_t copy = 0; copy < MARKS_IN_A_BUCKET; copy++) {
        _Atomic uint64_t *mark = find_mark(key);
        if (mark) *mark = 0;
    }
}

void tell_once(const char *sentence) {
    uint64_t key = (uintptr_t)sentence;
    if (!reader_knows(key) && WRITE(RECORD_NOTICE, {sentence, strlen(sentence)})) reader_learns(key);
}
