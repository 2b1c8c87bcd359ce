#pragma once

#include <memory>

#include "app/ggml_recorder/nodes.h"
#include "app/ggml_recorder/step.h"
#include "core/channel/channel.h"
#include "core/trace/writer.h"

namespace genscope::ggml {

/// What a process is asked to do. core/target/llama_cpp.cpp writes it.
struct Order {
    Path trace;
    SessionInfo session;
    bool isLocked = false;                // the program's own recorder holds the lock of that trace
    std::optional<OperationSlice> focus;  // whose nodes are wanted
    bool isStepped = false;               // by a debugger, on the channel that the program has inherited

    static Order parse(const char* text);
};

/// The trace of one llama.cpp context.
class Recording {
public:
    /// Takes the first of NAME.gstrace, NAME.2.gstrace and so on that the run has not written.
    Recording(const Order& order, const Graph& graph, std::shared_ptr<const ModelFile> file);

    /// Runs the graph through `run` exactly once, unless it throws first.
    void step(const Graph& graph, void* scheduler, const std::function<int(Stops&)>& run);
    /// Adds a step that failed before it had a graph.
    void refuse(const std::string& why);
    /// The trace ends here, and says why.
    void lose(const std::string& why);

private:
    std::deque<OperationSlice> slicesWanted(const Graph& graph, const Sequences::Step& step) const;
    TokenPieces newPiecesIn(const StepRecord& record);
    /// Waits until the debugger wants a step. Gives nothing if there is no debugger.
    std::optional<Json> waitForTurn();
    void tellDebugger(Inside inside);

    const Order& order_;
    std::shared_ptr<const ModelFile> file_;
    ModelInfo model_;
    std::optional<TraceWriter> writer_;
    std::optional<Channel> debugger_;
    Sequences sequences_;
    std::vector<LayerRecord> spareLayers_;
    std::vector<bool> hasPiece_;
    int64_t steps_ = 0;
};

}  // namespace genscope::ggml
