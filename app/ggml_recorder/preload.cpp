// Stands in front of a few of ggml's functions. It uses no header of llama.cpp's, so that one library fits every build.

#include <array>
#include <climits>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>

#include "app/ggml_recorder/hooks.h"

#define GENSCOPE_EXPORT extern "C" __attribute__((visibility("default")))

namespace {

using genscope::ggml::Hooks;
using genscope::ggml::NodeCallback;

const char* order = nullptr;
const Hooks* hooks = nullptr;
pthread_once_t started = PTHREAD_ONCE_INIT;

Dl_info libraryOf(const void* address) {
    Dl_info library{};
    dladdr(address, &library);
    return library;
}

/// A library that was opened privately, as ctypes opens them, is not among those that RTLD_NEXT searches.
void* findOriginal(const char* name) {
    if (void* next = dlsym(RTLD_NEXT, name)) return next;
    for (const link_map* each = _r_debug.r_map; each != nullptr; each = each->l_next) {
        void* library = dlopen(each->l_name, RTLD_LAZY | RTLD_NOLOAD);
        void* found = library == nullptr ? nullptr : dlsym(library, name);
        // The handle is kept, so that the function cannot be unloaded.
        if (found != nullptr && libraryOf(found).dli_fbase != libraryOf(&started).dli_fbase) return found;
        if (library != nullptr) dlclose(library);
    }
    return nullptr;
}

template <typename Function>
Function* original(Function*& known, const char* name) {
    if (known == nullptr) known = reinterpret_cast<Function*>(findOriginal(name));
    return known;
}

void start() {
    if (order == nullptr) order = std::getenv(genscope::ggml::kOrderVariable);
    if (order == nullptr) return;
    std::array<char, PATH_MAX> path{};
    const char* own = libraryOf(&started).dli_fname;
    std::snprintf(path.data(), path.size(), "%.*slibgenscope-ggml.so",
                  static_cast<int>(std::strrchr(own, '/') + 1 - own), own);
    void* recorder = dlopen(path.data(), RTLD_NOW | RTLD_LOCAL);
    if (recorder == nullptr) {
        std::fprintf(stderr, "genscope: the program runs unrecorded, because the recorder cannot be loaded: %s\n",
                     dlerror());
        return;
    }
    hooks = reinterpret_cast<genscope::ggml::Start>(dlsym(recorder, "genscope_hooks"))(order, findOriginal);
}

const Hooks* recorder() {
    pthread_once(&started, start);
    return hooks;
}

struct FileOptions {
    bool allocatesNothing;
    void** context;
};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): these are ggml's names, and two that Python calls

/// For a program that has loaded this library itself, before ggml.
GENSCOPE_EXPORT void genscope_start(const char* text) {
    order = strdup(text);
}

GENSCOPE_EXPORT void genscope_close() {
    if (hooks != nullptr) hooks->close();
}

GENSCOPE_EXPORT void* gguf_init_from_file(const char* path, FileOptions options) {
    static decltype(gguf_init_from_file)* known;
    void* header = original(known, __func__)(path, options);
    if (header != nullptr && recorder() != nullptr) hooks->openedFile(path, header);
    return header;
}

GENSCOPE_EXPORT void ggml_backend_buffer_set_usage(void* buffer, int usage) {
    constexpr int kWeights = 1;
    static decltype(ggml_backend_buffer_set_usage)* known;
    original(known, __func__)(buffer, usage);
    if (usage == kWeights && recorder() != nullptr) hooks->holdsWeights(buffer);
}

GENSCOPE_EXPORT void llama_set_warmup(void* context, bool isOn) {
    static decltype(llama_set_warmup)* known;
    original(known, __func__)(context, isOn);
    if (recorder() != nullptr) hooks->setWarmUp(isOn);
}

GENSCOPE_EXPORT void ggml_backend_sched_set_eval_callback(void* scheduler, NodeCallback callback, void* data) {
    static decltype(ggml_backend_sched_set_eval_callback)* known;
    original(known, __func__)(scheduler, callback, data);
    if (recorder() != nullptr) hooks->setCallback(scheduler, callback, data);
}

GENSCOPE_EXPORT bool ggml_backend_sched_alloc_graph(void* scheduler, void* graph) {
    static decltype(ggml_backend_sched_alloc_graph)* known;
    if (recorder() != nullptr) hooks->builtGraph(scheduler, graph);
    return original(known, __func__)(scheduler, graph);
}

GENSCOPE_EXPORT int ggml_backend_sched_graph_compute_async(void* scheduler, void* graph) {
    static decltype(ggml_backend_sched_graph_compute_async)* known;
    const auto compute = original(known, __func__);
    return recorder() != nullptr ? hooks->compute(scheduler, graph, compute) : compute(scheduler, graph);
}

// NOLINTEND(readability-identifier-naming)

/// llama.cpp's log is the only place that says why it refused a batch, which never becomes a graph.
#define GENSCOPE_LLAMA_LOG "_Z18llama_log_internal14ggml_log_levelPKcz"
GENSCOPE_EXPORT void logOfLlama(int level, const char* format, ...) __asm__(GENSCOPE_LLAMA_LOG);

void logOfLlama(int level, const char* format, ...) {
    constexpr int kError = 4;
    static decltype(logOfLlama)* known;
    va_list arguments;
    va_start(arguments, format);
    char* text = nullptr;
    const int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (length < 0) return;
    original(known, GENSCOPE_LLAMA_LOG)(level, "%s", text);
    if (level == kError && hooks != nullptr) hooks->loggedError(text);
    std::free(text);
}
