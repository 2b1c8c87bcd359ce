// Follows the models, schedulers and contexts of a process. Whatever fails here, the program goes on.

#include <cstdio>
#include <mutex>
#include <regex>

#include <unistd.h>

#include "app/ggml_recorder/recording.h"
#include "core/base/strings.h"

namespace genscope::ggml {
namespace {

struct Scheduler {
    Listener listener;
    void* builtGraph = nullptr;
    std::shared_ptr<const Graph> graph;  // null unless that is a language model's
};

struct Context {
    std::mutex turn;
    std::shared_ptr<const ModelFile> file;
    std::optional<Recording> recording;
    bool isOver = false;
    bool hasSteps = false;
    int64_t lastUse = 0;
};

struct Process {
    Order order;
    pid_t id = ::getpid();
    std::mutex turn;                                                // for all below
    std::map<const void*, std::shared_ptr<const ModelFile>> files;  // by the buffers of their weights
    std::map<void*, Scheduler> schedulers;
    std::map<const Tensor*, std::shared_ptr<Context>> contexts;  // by their first caches
    int64_t uses = 0;
    bool isClosed = false;
};

// It is never destroyed, since the program's threads may outlive its static objects.
Process* process = nullptr;
thread_local std::shared_ptr<const ModelFile> latestFile;
thread_local std::weak_ptr<Context> latestContext;
thread_local std::string errors;  // that llama.cpp has logged since the latest step
thread_local bool isWarmingUp = false;
thread_local bool isComputing = false;

void tell(const std::string& what) {
    std::fprintf(stderr, "genscope: %s\n", printable(what).c_str());
}

template <typename Work>
void guarded(Work work) noexcept {
    try {
        if (process->id == ::getpid()) work();
    } catch (const std::exception& error) {
        tell(std::string(error.what()) + "; the program continues");
    }
}

void openedFile(const char* path, const void* header) {
    guarded([&] {
        if (auto file = ModelFile::read(path, header)) latestFile = std::make_shared<ModelFile>(std::move(*file));
    });
}

void holdsWeights(const void* buffer) {
    guarded([&] {
        const std::scoped_lock lock(process->turn);
        process->files[buffer] = latestFile;
    });
}

void setCallback(void* scheduler, NodeCallback callback, void* data) {
    guarded([&] {
        const std::scoped_lock lock(process->turn);
        process->schedulers[scheduler].listener = {callback, data};
    });
}

void builtGraph(void* scheduler, void* graph) {
    guarded([&] {
        if (isComputing) return;
        std::optional<Graph> read = Graph::read(graph);
        const std::scoped_lock lock(process->turn);
        Scheduler& own = process->schedulers[scheduler];
        own.builtGraph = graph;
        own.graph = read ? std::make_shared<Graph>(std::move(*read)) : nullptr;
    });
}

void finish(Context& context) {
    // A step that is still running leaves its trace without an ending.
    const std::unique_lock lock(context.turn, std::try_to_lock);
    if (!lock) return;
    context.isOver = true;
    context.recording.reset();
}

/// No word reaches the recorder when a context is freed, so the ones that have rested longest are closed.
std::shared_ptr<Context> contextOf(const Graph& graph) {
    constexpr size_t kMostOpen = 32;
    const auto holder =
        std::ranges::find_if(graph.layers, [](const GraphLayer& each) { return !each.weights.empty(); });
    std::shared_ptr<const ModelFile> file =
        holder == graph.layers.end() ? nullptr : process->files[holder->weights[0]->buffer];
    std::shared_ptr<Context>& slot = process->contexts[graph.firstCache()];
    if (!slot || slot->file != file) (slot = std::make_shared<Context>())->file = std::move(file);
    std::shared_ptr<Context> context = slot;
    context->lastUse = ++process->uses;
    if (process->contexts.size() > kMostOpen)
        process->contexts.erase(
            std::ranges::min_element(process->contexts, {}, [](const auto& each) { return each.second->lastUse; }));
    return context;
}

/// The server finds out what its cache can do with two tokens of id 0.
bool isTrial(const Graph& graph) {
    return graph.tokens != nullptr && graph.tokens->integers() == std::vector<int64_t>{0, 0};
}

void recordStep(Context& context, const Graph& graph, void* scheduler, const std::function<int(Stops&)>& run) {
    const std::scoped_lock lock(context.turn);
    if (context.isOver || isWarmingUp || (!context.hasSteps && isTrial(graph))) return;
    context.hasSteps = true;
    try {
        if (!context.recording)
            context.recording.emplace(process->order, graph,
                                      context.file ? context.file : std::make_shared<ModelFile>());
        context.recording->step(graph, scheduler, run);
    } catch (const std::exception& error) {
        context.isOver = true;
        const std::string why = std::string("the recorder could not follow llama.cpp: ") + error.what();
        tell(why + "; the program continues");
        if (context.recording) context.recording->lose(why);
        context.recording.reset();
    }
}

int compute(void* scheduler, void* graph, Compute original) {
    std::optional<int> status;
    std::exception_ptr thrown;  // by ggml, and so the program's to catch
    guarded([&] {
        std::unique_lock lock(process->turn);
        const Scheduler own = process->schedulers[scheduler];
        if (process->isClosed || own.builtGraph != graph || !own.graph) return;
        const std::shared_ptr<Context> context = contextOf(*own.graph);
        lock.unlock();
        latestContext = context;
        errors.clear();
        recordStep(*context, *own.graph, scheduler, [&](Stops& stops) {
            isComputing = true;
            status = stops.run(scheduler, graph, original, own.listener, thrown);
            isComputing = false;
            return *status;
        });
    });
    if (thrown) std::rethrow_exception(thrown);
    return status ? *status : original(scheduler, graph);
}

/// A full cache and an abort have positive results, and programs expect them.
void loggedError(const char* text) {
    guarded([&] {
        constexpr size_t kMostText = 1000;
        const std::string_view line = text;
        if (!line.starts_with("llama_decode: failed to decode")) {
            errors = errors.substr(errors.size() > kMostText ? errors.size() : 0) + text;
            return;
        }
        static const std::regex kBlanks(R"(\s+)");
        const std::string why =
            std::regex_replace(std::exchange(errors, {}).append(line.substr(0, line.find('\n'))), kBlanks, " ");
        const std::shared_ptr<Context> context = latestContext.lock();
        if (!context || line.find("ret = -") == std::string::npos) return;
        const std::scoped_lock lock(context->turn);
        if (context->recording) context->recording->refuse(toUtf8Lossy(why));
    });
}

void closeAll() {
    guarded([] {
        const std::scoped_lock lock(process->turn);
        process->isClosed = true;
        for (const auto& each : process->contexts) finish(*each.second);
    });
}

}  // namespace
}  // namespace genscope::ggml

// NOLINTNEXTLINE(readability-identifier-naming): the preloaded library looks for this name
extern "C" __attribute__((visibility("default"))) const genscope::ggml::Hooks* genscope_hooks(
    const char* order, genscope::ggml::Finder find) {
    using namespace genscope::ggml;
    static const Hooks kHooks{openedFile,  holdsWeights, [](bool isOn) { isWarmingUp = isOn; },
                              setCallback, builtGraph,   compute,
                              loggedError, closeAll};
    try {
        connect(find);
        process = new Process{Order::parse(order)};
        std::atexit(closeAll);
        return &kHooks;
    } catch (const std::exception& error) {
        tell(std::string(error.what()) + "; the program runs unrecorded");
        return nullptr;
    }
}
