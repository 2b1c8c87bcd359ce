#pragma once

#include <functional>
#include <unordered_map>

#include "app/ggml_recorder/graph.h"
#include "core/trace/records.h"

namespace genscope::ggml {

/// A program's own callback.
struct Listener {
    NodeCallback callback = nullptr;
    void* data = nullptr;
};

/// Runs a graph, and stops after some of its nodes, whose memory later ones use again.
class Stops {
public:
    void add(const Tensor* node, std::function<void()> look) { looks_.emplace(node, std::move(look)); }
    /// Gives ggml's status. The `listener` is called as it would have been, and what a backend throws is left in
    /// `thrown`.
    int run(void* scheduler, void* graph, Compute compute, Listener listener, std::exception_ptr& thrown) noexcept;
    /// Throws what a look threw.
    void requireSound() const;

private:
    static bool onNode(void* node, bool isAsking, void* self);

    std::unordered_multimap<const Tensor*, std::function<void()>> looks_;
    Listener listener_;
    bool isListenerWaiting_ = false;
    std::exception_ptr failure_;
};

/// The summaries of the residual stream, with one stop for each layer, and the likeliest tokens.
class StreamCapture {
public:
    static constexpr int64_t kWidth = 5;  // the projections and the norm

    struct Layer {
        std::span<const float> output;  // [tokens, kWidth]; empty unless it was seen for each token
        std::array<std::span<const float>, 2> parts;
        int64_t nonFinite = 0;
    };

    /// `wanted` are the rows of the logits to look at. Unless `isInOrder`, the last layer's rows are not the tokens'.
    StreamCapture(const Graph& graph, Stops& stops, std::vector<int64_t> wanted, bool isInOrder);

    const std::vector<Layer>& layers() const { return layers_; }
    /// For each row that is wanted.
    const std::vector<TopK>& tops() const { return tops_; }

private:
    std::span<const float> rowsOf(const Tensor& tensor);
    /// Of each row of `values`, less that of `less` if that is given.
    std::span<const float> summariesOf(std::span<const float> values, std::span<const float> less, int64_t width);
    void takeLayer(size_t index);

    const Graph& graph_;
    std::vector<Layer> layers_;
    std::vector<float> summaries_;  // that the layers point into, so it has room for all from the start
    std::vector<TopK> tops_;
    std::vector<float> entering_;  // the stream before the layer in hand
    std::vector<float> middle_;
    std::string scratch_;
};

}  // namespace genscope::ggml
