#include "app/ggml_recorder/capture.h"

#include <algorithm>
#include <cmath>

#include "kernels/summaries.h"

namespace genscope::ggml {
namespace {

constexpr size_t kTopTokens = 5;

/// [kProjections, width]
const std::vector<float>& signsOf(int64_t width) {
    thread_local std::vector<float> signs;
    if (std::ssize(signs) == kProjections * width) return signs;
    signs.resize(kProjections * width);
    for (int64_t index = 0; index < std::ssize(signs); ++index)
        signs[index] = (kernels::hashIndex(index % width) >> (16 + (index / width)) & 1U) != 0 ? 1 : -1;
    return signs;
}

/// Of each row of `values`, less that of `less` if that is given.
std::vector<float> summariesOf(std::span<const float> values, std::span<const float> less, int64_t width) {
    const float* signs = signsOf(width).data();
    const float share = less.empty() ? 0 : 1;
    std::vector<float> summaries;
    for (size_t first = 0; first < values.size(); first += width) {
        const float* row = &values[first];
        const float* other = less.empty() ? signs : &less[first];
        float a = 0;
        float b = 0;
        float c = 0;
        float d = 0;
        float squares = 0;
#pragma omp simd reduction(+ : a, b, c, d, squares)
        for (int64_t column = 0; column < width; ++column) {
            const float value = row[column] - (share * other[column]);
            a += value * signs[column];
            b += value * signs[width + column];
            c += value * signs[(2 * width) + column];
            d += value * signs[(3 * width) + column];
            squares += value * value;
        }
        summaries.insert(summaries.end(), {a, b, c, d, std::sqrt(squares)});
    }
    return summaries;
}

TopK topOf(std::span<const float> logits) {
    // Together, the tokens this far below the best one change no probability by a thousandth.
    constexpr float kNegligible = 19;
    TopK top;
    float least = NAN;
    for (int64_t id = 0; id < std::ssize(logits); ++id) {
        if (logits[id] <= least || (std::isnan(logits[id]) && top.ids.size() == kTopTokens)) continue;
        const auto rank =
            std::ranges::find_if(top.logits, [&](float each) { return each < logits[id]; }) - top.logits.begin();
        top.ids.insert(top.ids.begin() + rank, id);
        top.logits.insert(top.logits.begin() + rank, logits[id]);
        if (top.ids.size() < kTopTokens) continue;
        top.ids.resize(kTopTokens);
        top.logits.resize(kTopTokens);
        least = top.logits.back();
    }
    const float best = top.logits[0];
    double sum = 0;
    for (const float logit : logits) {
        if (!(logit < best - kNegligible)) sum += std::exp(logit - best);
    }
    for (const float logit : top.logits) top.probabilities.push_back(static_cast<float>(std::exp(logit - best) / sum));
    return top;
}

}  // namespace

bool Stops::onNode(void* node, bool isAsking, void* self) {
    Stops& stops = *static_cast<Stops*>(self);
    const auto [first, last] = stops.looks_.equal_range(static_cast<const Tensor*>(node));
    const Listener& listener = stops.listener_;
    if (isAsking) {
        stops.isListenerWaiting_ = listener.callback != nullptr && listener.callback(node, true, listener.data);
        return first != last || stops.isListenerWaiting_;
    }
    try {
        std::for_each(first, last, [](const auto& each) { each.second(); });
    } catch (const std::exception&) {
        stops.failure_ = std::current_exception();
    }
    return !stops.isListenerWaiting_ || listener.callback(node, false, listener.data);
}

int Stops::run(void* scheduler, void* graph, Compute compute, Listener listener, std::exception_ptr& thrown) noexcept {
    listener_ = listener;
    functions().setCallback(scheduler, onNode, this);
    int status = -1;
    try {
        status = compute(scheduler, graph);
        functions().synchronize(scheduler);
    } catch (...) {
        thrown = std::current_exception();
    }
    functions().setCallback(scheduler, listener.callback, listener.data);
    return status;
}

void Stops::requireSound() const {
    if (failure_) std::rethrow_exception(failure_);
}

StreamCapture::StreamCapture(const Graph& graph, Stops& stops, std::vector<int64_t> wanted, bool isInOrder)
    : graph_(graph), layers_(graph.layers.size()) {
    const auto isWhole = [&](const Tensor* node) {
        return node != nullptr && node->typeName() == "f32" && node->count() == node->sizes[0] * graph.tokenCount();
    };
    const auto takeStream = [this] {
        const auto rows = rowsOf(*graph_.stream);
        entering_.assign(rows.begin(), rows.end());
    };
    if (isWhole(graph.stream)) graph.stream->isLeaf() ? takeStream() : stops.add(graph.stream, takeStream);
    for (size_t index = 0; index < layers_.size(); ++index) {
        if (!isInOrder && index + 1 == layers_.size()) break;
        if (isWhole(graph.layers[index].output))
            stops.add(graph.layers[index].output, [this, index] { takeLayer(index); });
        for (size_t part = 0; part < 2; ++part) {
            const Tensor* raw = graph.layers[index].rawParts.at(part);
            if (!isWhole(raw)) continue;
            stops.add(raw, [this, raw, &taken = layers_[index].parts.at(part)] {
                taken = summariesOf(rowsOf(*raw), {}, raw->sizes[0]);
            });
        }
    }
    if (graph.logits == nullptr || graph.logits->typeName() != "f32" || wanted.empty()) return;
    stops.add(graph.logits, [this, rows = std::move(wanted)] {
        const Tensor& logits = *graph_.logits;
        for (const int64_t row : rows) {
            const auto bytes =
                logits.read(row * static_cast<int64_t>(logits.strides[1]), 4 * logits.sizes[0], scratch_);
            tops_.push_back(topOf({reinterpret_cast<const float*>(bytes.data()), bytes.size() / 4}));
        }
    });
}

std::span<const float> StreamCapture::rowsOf(const Tensor& tensor) {
    const std::string_view bytes = tensor.read(0, 4 * tensor.count(), scratch_);
    return {reinterpret_cast<const float*>(bytes.data()), bytes.size() / 4};
}

/// The last sum may have been made in the place of one operand, but the other is still there.
void StreamCapture::takeLayer(size_t index) {
    const GraphLayer& layer = graph_.layers[index];
    const Tensor& output = *layer.output;
    const int64_t width = output.sizes[0];
    const bool hasParts = layer.middle != nullptr && std::ssize(entering_) == output.count();
    const bool isMiddleGone = hasParts && layer.middle->data == output.data;
    if (hasParts) {
        const Tensor* branch = output.sources[output.sources[0]->data == output.data ? 1 : 0];
        const auto rows = rowsOf(isMiddleGone ? *branch : *layer.middle);
        middle_.assign(rows.begin(), rows.end());
    }
    const auto rows = rowsOf(output);
    Layer& taken = layers_[index];
    taken.output = summariesOf(rows, {}, width);
    const auto isOdd = [](float value) { return !std::isfinite(value); };
    if (std::ranges::any_of(taken.output, isOdd)) taken.nonFinite = std::ranges::count_if(rows, isOdd);
    if (isMiddleGone) std::ranges::transform(rows, middle_, middle_.begin(), std::minus());
    if (hasParts && layer.rawParts[0] == nullptr) taken.parts[0] = summariesOf(middle_, entering_, width);
    if (hasParts && layer.rawParts[1] == nullptr) taken.parts[1] = summariesOf(rows, middle_, width);
    entering_.assign(rows.begin(), rows.end());
}

}  // namespace genscope::ggml
