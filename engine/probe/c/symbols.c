// Finds the functions that the hooks stand in front of.
#include "probe.h"

#include <dlfcn.h>
#include <link.h>

// A probe of any version, under any name, has these two hooks and no ggml behind them. So no version may drop them.
static bool is_a_probe(const char *library) {
    void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    if (!handle) return false;
    bool has_hooks = dlsym(handle, "ggml_backend_sched_reset") && dlsym(handle, "llama_batch_ext_set_output_embd");
    bool has_ggml = dlsym(handle, "ggml_init") != NULL;
    dlclose(handle);
    return has_hooks && !has_ggml;
}

static bool is_a_hook(void *symbol) {
    Dl_info place;
    return dladdr(symbol, &place) && is_a_probe(place.dli_fname);
}

// Looks in a library that is already loaded, and in those that it needs.
static void *find_in(const char *library, const char *name) {
    void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    if (!handle) return NULL;
    void *symbol = dlsym(handle, name);
    // A handle that gave a symbol stays open, so that the library cannot be unloaded under a remembered address.
    if (symbol && !is_a_hook(symbol)) return symbol;
    dlclose(handle);
    return NULL;
}

// The loaded libraries, in the order in which they were loaded.
struct libraries {
    size_t count;
    char **paths;
};

static int list_library(struct dl_phdr_info *library, size_t size, void *data) {
    (void)size;
    struct libraries *found = data;
    if (!library->dlpi_name || !library->dlpi_name[0]) return 0;  // That is the program itself.
    char **paths = realloc(found->paths, (found->count + 1) * sizeof *paths);
    if (!paths) return 1;
    found->paths = paths;
    paths[found->count] = strdup(library->dlpi_name);
    if (paths[found->count]) found->count++;
    return 0;
}

static struct libraries list_libraries(void) {
    struct libraries found = {0};
    dl_iterate_phdr(list_library, &found);
    return found;
}

static void free_libraries(struct libraries found) {
    for (size_t library = 0; library < found.count; library++) free(found.paths[library]);
    free(found.paths);
}

// After a tail call, or a call from another probe, the return address lies in a library that may lack the function.
static void *find_anywhere(const char *name) {
    struct libraries found = list_libraries();
    void *symbol = NULL;
    for (size_t library = 0; library < found.count && !symbol; library++) symbol = find_in(found.paths[library], name);
    free_libraries(found);
    return symbol;
}

// RTLD_NEXT misses a library that was opened with RTLD_LOCAL, as backends are, and as Python opens libllama.
// A probe that was loaded after this one is passed over, so it never runs.
void *find_symbol(const char *name, void *caller) {
    void *symbol = dlsym(RTLD_NEXT, name);
    if (symbol && is_a_hook(symbol)) symbol = NULL;
    Dl_info from;
    if (!symbol && dladdr(caller, &from)) symbol = find_in(from.dli_fname, name);
    if (!symbol) symbol = find_anywhere(name);
    dlerror();  // The program must not find our failures there.
    return symbol;
}

// Of several probes, only the one that was loaded first measures. An older one may still hand its calls to this one.
static bool is_the_first_probe(void) {
    Dl_info own;
    if (!dladdr((void *)is_the_first_probe, &own)) return false;
    struct libraries found = list_libraries();
    size_t first = 0;
    while (first < found.count && !is_a_probe(found.paths[first])) first++;
    bool is_first = first == found.count || strcmp(found.paths[first], own.dli_fname) == 0;
    free_libraries(found);
    dlerror();
    return is_first;
}

// The first copy of ggml that computes is the one that is measured.
static bool uses_the_first_ggml(void *caller) {
    static void *_Atomic first;
    void *landmark = find_symbol("ggml_init", caller);
    void *expected = NULL;
    return atomic_compare_exchange_strong(&first, &expected, landmark) || expected == landmark;
}

// A hook with more callers than it can remember would look its original up at every call.
static bool has_one_original_for_all(const struct originals *originals) {
    for (size_t place = 0; place < COUNT_OF(originals->known); place++) {
        if (!originals->known[place].is_ready) return false;
        if (originals->known[place].original.function != originals->known[0].original.function) return false;
    }
    return true;
}

struct original find_original(struct originals *originals, const char *name, void *caller) {
    for (size_t place = 0; place < COUNT_OF(originals->known) && place < originals->count; place++) {
        if (!originals->known[place].is_ready) continue;
        void *known_caller = originals->known[place].caller;
        if (!known_caller || known_caller == caller) return originals->known[place].original;
    }
    if (has_one_original_for_all(originals)) return originals->known[0].original;
    struct original original = {find_symbol(name, caller), is_the_first_probe() && uses_the_first_ggml(caller)};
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
