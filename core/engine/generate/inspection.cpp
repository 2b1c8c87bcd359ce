#include "core/engine/generate/inspection.h"

#include <cmath>
#include <numeric>

#include "core/engine/device/ops.h"
#include "core/engine/generate/attention_weights.h"
#include "core/engine/generate/sampler.h"
#include "core/engine/model/modules/recurrence.h"

namespace genscope {
namespace {

/// The last slice of a long step has at least this many.
constexpr int64_t kMostQueries = kSliceLength / 2;
constexpr int64_t kLensTokens = 5;

Tensor pick(const Tensor& tensor, int axis, int64_t index) {
    return tensor.narrow(axis, {index, index + 1});
}

PinnedTensor named(const char* name, Focus focus, FloatArray values) {
    return {.name = name, .row = focus.row, .layer = focus.layer, .head = focus.head, .values = std::move(values)};
}

/// Hidden keys are NaN, which tells them from keys that merely get no weight.
PinnedTensor attentionWeights(const AttentionCall& call, Focus focus, int64_t past) {
    const int64_t head = focus.head - call.firstHead;
    const int64_t kvHead = (call.heads.firstQueryHead + head) / call.heads.queriesPerKv;
    const Range shown{std::max<int64_t>(call.queries.size(1) - kMostQueries, 0), call.queries.size(1)};
    const auto queries = ops::readFloats(pick(pick(call.queries, 0, focus.row), 2, head).narrow(1, shown));
    const auto keys = ops::readFloats(pick(pick(call.keys, 0, focus.row), 1, kvHead));
    const int64_t width = call.queries.size(3);
    const int64_t count = call.keys.size(2);
    PinnedTensor weights =
        named("attention", focus, {{shown.size(), count}, std::vector<float>(shown.size() * count, NAN)});
    weights.origin = {past + shown.begin, call.mask.firstKey};
    for (int64_t query = 0; query < shown.size(); ++query) {
        weighKeys(std::span(queries).subspan(query * width, width), keys,
                  runsOf(call.mask, focus.row, shown.begin + query), call.scale,
                  std::span(weights.values.values).subspan(query * count, count));
    }
    return weights;
}

std::vector<PinnedTensor> recurrentTensors(const RecurrentState& state, Focus focus) {
    const Tensor ssm = pick(state.ssm, 0, focus.row);
    const int64_t bands = Recurrence::bandsOf({.heads = ssm.size(1), .headDim = ssm.size(2)});
    const int64_t heads = ssm.size(1) / bands;
    if (!Range{0, bands}.contains(focus.head)) return {};
    const Tensor band = ssm.narrow(1, {focus.head * heads, (focus.head + 1) * heads});
    std::vector<PinnedTensor> tensors{
        named("state", focus, {{heads * ssm.size(2), ssm.size(3)}, ops::readFloats(band)})};
    const Tensor window = pick(state.window, 0, focus.row);
    if (window.count() > 0) {
        tensors.push_back(named("convolution", focus, {{window.size(1), window.size(2)}, ops::readFloats(window)}));
    }
    return tensors;
}

}  // namespace

std::vector<PinnedTensor> inspectStep(Session& session, Place place, Focus focus, const Progress& progress) {
    std::vector<PinnedTensor> tensors;
    PinnedTensor lens = named("lens", focus, {});
    const auto predict = [&](int64_t layer, const Tensor& hidden) {
        if (focus.row >= hidden.size(0)) return;
        const Tensor last = pick(pick(hidden, 0, focus.row), 1, hidden.size(1) - 1);
        const TopK top = topOf(session.model().decoder->logitsOf(last), kLensTokens);
        lens.values.shape = {layer + 1, std::ssize(top.ids)};
        std::ranges::copy(top.probabilities, std::back_inserter(lens.values.values));
        std::ranges::copy(top.ids, std::back_inserter(lens.tokens));
    };
    const auto weigh = [&](const AttentionCall& call) {
        const bool hasHead = Range{call.firstHead, call.firstHead + call.queries.size(2)}.contains(focus.head);
        const bool maskFits = call.mask.queries == call.queries.size(1) && call.mask.keys == call.keys.size(2);
        if (call.layer != focus.layer || !hasHead || !maskFits || focus.row >= call.queries.size(0) || !tensors.empty())
            return;
        tensors.push_back(attentionWeights(call, focus, session.loop().cache().length()));
    };
    session.revisit(place, {predict, weigh}, progress);
    const auto states = session.loop().cache().statesOf(focus.layer);
    if (!states.empty() && focus.row < states[0].ssm.size(0)) tensors = recurrentTensors(states[0], focus);
    if (!lens.tokens.empty()) tensors.push_back(std::move(lens));
    return tensors;
}

std::vector<TopK> nearestTokens(const Model& model, const FloatArray& rows, int64_t count, const Progress& progress) {
    constexpr int64_t kTile = 2048;
    const int64_t width = model.info.width;
    const int64_t vocabulary = model.info.vocabulary;
    const auto normalize = [&](std::vector<float>& values) {
        for (auto row = values.begin(); row != values.end(); row += width) {
            const double length = std::sqrt(std::inner_product(row, row + width, row, 0.0));
            std::for_each(row, row + width,
                          [&](float& value) { value = length > 0 ? static_cast<float>(value / length) : 0; });
        }
    };
    std::vector<float> directions = rows.values;
    normalize(directions);
    const Tensor given = Tensor::borrow({}, DType::Float32, {rows.shape[0], width}, directions.data());
    std::vector<std::vector<float>> cosines(rows.shape[0]);
    for (int64_t first = 0; first < vocabulary; first += kTile) {
        report(progress, static_cast<double>(first), static_cast<double>(vocabulary));
        std::vector<int64_t> ids(std::min(kTile, vocabulary - first));
        std::iota(ids.begin(), ids.end(), first);
        std::vector<float> tokens = model.decoder->embeddingsOf(ids).values;
        normalize(tokens);
        const Tensor products = Tensor::allocate({}, DType::Float32, {rows.shape[0], std::ssize(ids)});
        ops::linear(given, {Tensor::borrow({}, DType::Float32, {std::ssize(ids), width}, tokens.data())}, products);
        for (int64_t row = 0; row < rows.shape[0]; ++row) {
            std::copy_n(products.data<float>() + row * ids.size(), ids.size(), std::back_inserter(cosines[row]));
        }
    }
    std::vector<TopK> nearest;
    nearest.reserve(cosines.size());
    for (const auto& row : cosines) nearest.push_back(topOf(row, count));
    return nearest;
}

}  // namespace genscope
