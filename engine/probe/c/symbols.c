// Finds the functions that the hooks stand in front of.
#include "probe.h"

#include <dlfcn.h>
#include <link.h>

#define MOST_LIBRARIES 32

static bool is_the_probes_own(void *symbol) {
    Dl_info own;
    Dl_info other;
    return dladdr((void *)is_the_probes_own, &own) && dladdr(symbol, &other) && own.dli_fbase == other.dli_fbase;
}

// Looks in a library that is already loaded, and in those that it needs.
static void *find_in(const char *library, const char *name) {
    void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    if (!handle) return NULL;
    void *symbol = dlsym(handle, name);
    // A handle that gave a symbol stays open, so that the library cannot be unloaded under a remembered address.
    if (symbol && !is_the_probes_own(symbol)) return symbol;
    dlclose(handle);
    return NULL;
}

struct libraries {
    size_t count;
    char *paths[MOST_LIBRARIES];
};

static int list_library(struct dl_phdr_info *library, size_t size, void *data) {
    (void)size;
    struct libraries *found = data;
    const char *path = library->dlpi_name;
    if (path && found->count < MOST_LIBRARIES && (strstr(path, "ggml") || strstr(path, "llama"))) {
        found->paths[found->count++] = strdup(path);
    }
    return 0;
}

// After a tail call, the return address lies in a library that may know nothing of the function.
static void *find_anywhere(const char *name) {
    struct libraries found = {0};
    dl_iterate_phdr(list_library, &found);
    void *symbol = NULL;
    for (size_t library = 0; library < found.count; library++) {
        if (!symbol && found.paths[library]) symbol = find_in(found.paths[library], name);
        free(found.paths[library]);
    }
    return symbol;
}

// RTLD_NEXT misses a library that was opened with RTLD_LOCAL, as backends are, and as Python opens libllama.
void *find_symbol(const char *name, void *caller) {
    void *symbol = dlsym(RTLD_NEXT, name);
    Dl_info from;
    if (!symbol && dladdr(caller, &from)) symbol = find_in(from.dli_fname, name);
    if (!symbol) symbol = find_anywhere(name);
    dlerror();  // The program must not find our failures there.
    return symbol;
}

// The first copy of ggml that computes is the one that is measured.
static bool uses_the_first_ggml(void *caller) {
    static void *_Atomic first;
    void *landmark = find_symbol("ggml_init", caller);
    void *expected = NULL;
    return atomic_compare_exchange_strong(&first, &expected, landmark) || expected == landmark;
}

struct original find_original(struct originals *originals, const char *name, void *caller) {
    for (size_t place = 0; place < COUNT_OF(originals->known) && place < originals->count; place++) {
        if (!originals->known[place].is_ready) continue;
        void *known_caller = originals->known[place].caller;
        if (!known_caller || known_caller == caller) return originals->known[place].original;
    }
    struct original original = {find_symbol(name, caller), uses_the_first_ggml(caller)};
    if (!original.function) return original;
    size_t place = originals->count++;
    if (place < COUNT_OF(originals->known)) {
        bool is_global = dlsym(RTLD_NEXT, name) == original.function;
        dlerror();
        originals->known[place].caller = is_global ? NULL : caller;
        originals->known[place].original = original;
        originals->known[place].is_ready = true;
    }
    return original;
}

bool check_once(_Atomic int *state, bool (*check)(void *caller), void *caller) {
    int expected = UNCHECKED;
    if (*state == UNCHECKED && atomic_compare_exchange_strong(state, &expected, CHECKING)) {
        *state = check(caller) ? PASSED : FAILED;
    }
    return *state == PASSED;
}
