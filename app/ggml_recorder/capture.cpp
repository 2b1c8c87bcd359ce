#include "app/ggml_recorder/capture.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <stdexcept>

#include "kernels/summaries.h"

#ifdef __x86_64__
#define GENSCOPE_WIDE_VECTORS [[gnu::target_clones("avx2", "default")]]
#else
#define GENSCOPE_WIDE_VECTORS
#endif

namespace genscope::ggml {
namespace {

constexpr size_t kTopTokens = 5;

/// A word for each column. Each layer's weights push them out of the processor's cache, so they are kept small.
const std::vector<std::uint32_t>& signsOf(int64_t width) {
    thread_local std::vector<std::uint32_t> signs;
    for (int64_t column = std::ssize(signs); column < width; ++column) signs.push_back(~kernels::hashIndex(column));
    return signs;
}

float withSign(float value, std::uint32_t signs, unsigned projection) {
    return std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) ^ (signs << (15 - projection) & 0x80000000U));
}

GENSCOPE_WIDE_VECTORS void summarise(std::span<const float> values, std::span<const float> less, int64_t width,
                                     std::vector<float>& summaries) {
    const std::uint32_t* signs = signsOf(width).data();
    const std::uint32_t kept = less.empty() ? 0 : ~0U;
    for (size_t first = 0; first < values.size(); first += width) {
        const float* row = &values[first];
        const float* other = less.empty() ? row : &less[first];
        float a = 0;
        float b = 0;
        float c = 0;
        float d = 0;
        float squares = 0;
#pragma omp simd reduction(+ : a, b, c, d, squares)
        for (int64_t column = 0; column < width; ++column) {
            const float value = row[column] - std::bit_cast<float>(std::bit_cast<std::uint32_t>(other[column]) & kept);
            a += withSign(value, signs[column], 0);
            b += withSign(value, signs[column], 1);
            c += withSign(value, signs[column], 2);
            d += withSign(value, signs[column], 3);
            squares += value * value;
        }
        summaries.insert(summaries.end(), {a, b, c, d, std::sqrt(squares)});
    }
}

/// e to the power of x, for x up to 0, to a part in 10,000. Unlike `std::exp`, a loop of it is vectorised.
[[gnu::always_inline]] inline float roughExp(float x) {
    constexpr float kRounder = 0x1.8p23F;  // adding it leaves a whole number in the lowest bits
    const float power = (x < -60 ? -60 : x) * std::numbers::log2e_v<float>;
    const float rounded = power + kRounder;
    const float rest = (power - (rounded - kRounder)) * std::numbers::ln2_v<float>;
    const float series = 1 + (rest * (1 + (rest * (0.5F + (rest * ((1.0F / 6) + (rest * (1.0F / 24))))))));
    return series * std::bit_cast<float>((std::bit_cast<std::uint32_t>(rounded) + 127) << 23U);
}

void keepBest(std::span<const float> logits, Range ids, TopK& top) {
    for (int64_t id = ids.begin; id < ids.end; ++id) {
        if (top.ids.size() == kTopTokens && !(logits[id] > top.logits.back())) continue;
        const auto rank =
            std::ranges::find_if(top.logits, [&](float each) { return each < logits[id]; }) - top.logits.begin();
        top.ids.insert(top.ids.begin() + rank, id);
        top.logits.insert(top.logits.begin() + rank, logits[id]);
        top.ids.resize(std::min(top.ids.size(), kTopTokens));
        top.logits.resize(top.ids.size());
    }
}

GENSCOPE_WIDE_VECTORS TopK topOf(std::span<const float> logits) {
    constexpr int64_t kBlock = 256;
    const float* all = logits.data();
    TopK top;
    for (int64_t first = 0; first < std::ssize(logits); first += kBlock) {
        const int64_t end = std::min(first + kBlock, std::ssize(logits));
        const float least = first == 0 ? 0 : top.logits.back();
        int better = 0;
#pragma omp simd reduction(+ : better)
        for (int64_t id = first; id < end; ++id) better += all[id] > least ? 1 : 0;
        if (better > 0 || first == 0) keepBest(logits, {first, end}, top);
    }
    const float best = top.logits[0];
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t id = 0; id < logits.size(); ++id) sum += roughExp(all[id] - best);
    for (const float logit : top.logits) top.probabilities.push_back(std::exp(logit - best) / sum);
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
    summaries_.reserve(3 * layers_.size() * graph.tokenCount() * kWidth);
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

std::span<const float> StreamCapture::summariesOf(std::span<const float> values, std::span<const float> less,
                                                  int64_t width) {
    const size_t first = summaries_.size();
    if (first + (values.size() / width * kWidth) > summaries_.capacity())
        throw std::runtime_error("it computes a layer twice");
    summarise(values, less, width, summaries_);
    return std::span(summaries_).subspan(first);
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
