#include "core/compare/frontier.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "core/base/strings.h"

namespace genscope {
namespace {

using Index = Frontier::Index;

std::map<std::string, OperationKind> kindsByName() {
    std::map<std::string, OperationKind> kinds;
    const auto add = [&](OperationKind kind, std::string_view names) {
        for (const std::string& name : splitList(names)) kinds[name] = kind;
    };
    add(OperationKind::Move,
        "view reshape view_as reshape_as flatten unflatten squeeze unsqueeze transpose permute t T mT movedim swapaxes "
        "contiguous clone detach copy to type type_as float half bfloat16 double long int bool cpu cuda getitem "
        "setitem "
        "cat concat concatenate stack hstack vstack split split_with_sizes tensor_split chunk unbind narrow select "
        "index_select index_copy index_put gather expand expand_as broadcast_to repeat repeat_interleave tile roll "
        "flip "
        "pad view_as_complex view_as_real real imag complex masked_fill masked_scatter where dropout");
    add(OperationKind::Product, "linear matmul mm bmm einsum addmm baddbmm conv1d conv2d conv3d embedding grouped_mm");
    add(OperationKind::Softmax, "softmax");
    add(OperationKind::Nonlinearity, "silu gelu relu relu6 leaky_relu elu mish tanh sigmoid softplus hardswish");
    return kinds;
}

bool isConstant(const FloatArray& array) {
    return std::ranges::adjacent_find(array.values, std::not_equal_to()) == array.values.end();
}

}  // namespace

OperationKind kindOf(const Operation& operation) {
    static const std::map<std::string, OperationKind> kKinds = kindsByName();
    const bool isByNumber = operation.name == "neg" || operation.name == "mul" || operation.name == "div";
    if (isByNumber && operation.inputs.size() == 1) return OperationKind::Scaling;
    const auto known = kKinds.find(operation.name);
    return known == kKinds.end() ? OperationKind::Other : known->second;
}

bool isFloating(const Operation& operation) {
    return operation.dtype.find("float") != std::string::npos || operation.dtype.starts_with("complex");
}

Frontier::Frontier(const OperationSlice& own, const OperationSlice& other, Tolerances tolerances, bool isWider)
    : own_(own.operations),
      other_(other.operations),
      tolerances_(tolerances),
      isWider_(isWider),
      isChoice_(own.target == "choice") {
    for (const auto array : {&Operation::values, &Operation::context}) {
        for (const Operation& each : other_) {
            if (!(each.*array).values.empty()) candidates_.at(each.isData ? 1 : 0).push_back(&(each.*array));
        }
    }
    // A fault in one part hardly moves the stream, so its sums are taken apart even where they seem to agree.
    for (std::vector<Index> waiting{size() - 1}; own.target == "layer" && !waiting.empty();) {
        const Index index = waiting.back();
        waiting.pop_back();
        if ((own_[index].name != "add" && !isCopy(index)) || own_[index].isEarlier || !sums_.insert(index).second)
            continue;
        std::ranges::copy(dataInputs(index), std::back_inserter(waiting));
    }
    cone_ = unknownBehind({size() - 1}, own_.back().isData);
}

float Frontier::toleranceFor(Index index) const {
    return !isFloating(own_[index]) ? 1e-9F : own_[index].isData ? tolerances_.data : tolerances_.tables;
}

float Frontier::distanceOf(Index index) const {
    const Operation& own = own_[index];
    if (own.values.values.empty()) return 0;
    const auto [entry, isNew] = distances_.try_emplace(index, HUGE_VALF);
    if (!isNew) return entry->second;
    const float tolerance = toleranceFor(index);
    // What one program computes from the input, another may be handed.
    for (const bool isData : {own.isData, !own.isData}) {
        if (entry->second > tolerance)
            entry->second =
                std::min(entry->second, distanceAmong(own.values, candidates_.at(isData ? 1 : 0), tolerance));
    }
    // The values that matter may be too few to be found, as the logits of the chosen experts are.
    if (entry->second > tolerance && !own.context.values.empty() &&
        own.values.shape.back() < own.context.shape.back() && own.values.values.size() < 8) {
        entry->second =
            std::min(entry->second, distanceAmong(own.context, candidates_.at(own.isData ? 1 : 0), tolerance));
    }
    // A table may be longer than the other run's, and so may a sample.
    const std::array<const FloatArray*, 1> whole{&own.values};
    for (const Operation& other : other_) {
        const bool mayBePart = (own.isCut || isWider_) && entry->second > tolerance && other.isData == own.isData &&
                               !isConstant(other.values) && isFloating(own) && own.values.shape.size() > 1 &&
                               other.values.values.size() < own.values.values.size() &&
                               other.values.shape.back() % own.values.shape.back() == 0;
        if (mayBePart) entry->second = std::min(entry->second, distanceAmong(other.values, whole, tolerance));
    }
    return entry->second;
}

bool Frontier::isCopy(Index index) const {
    const std::string& name = own_[index].name;
    const bool isSamplers =
        isChoice_ && (own_[index].inputs.size() > 1 || !isFloating(own_[index])) && name != "gather";
    return kindOf(own_[index]) == OperationKind::Move && !isSamplers && (isFloating(own_[index]) || name != "cat");
}

std::vector<Index> Frontier::dataInputs(Index index) const {
    std::vector<Index> inputs;
    for (const Index input : own_[index].inputs) {
        if (own_[input].isData == own_[index].isData && (isFloating(own_[input]) || !own_[index].isData || isChoice_))
            inputs.push_back(input);
    }
    return inputs;
}

std::optional<Index> Frontier::twinOf(Index index) const {
    for (Index other = std::ssize(other_) - 1; other >= 0; --other) {
        const auto found = arrangementOf(own_[index].values, other_[other].values, toleranceFor(index));
        if (found && std::abs(found->factor - 1) <= toleranceFor(index)) return other;
    }
    return std::nullopt;
}

bool Frontier::isKnown(Index index) const {
    if (const auto known = known_.find(index); known != known_.end()) return known->second;
    const Operation& own = own_[index];
    const std::vector<Index> inputs = dataInputs(index);
    const auto areAll = [&](bool (Frontier::*test)(Index) const) {
        return std::ranges::all_of(inputs, [&](Index input) { return (this->*test)(input); });
    };
    const auto isMultiple = [&](const Operation& other) {
        constexpr size_t kFewest = 8;
        return own.values.values.size() >= kFewest && arrangementOf(own.values, other.values, toleranceFor(index));
    };
    if (isChoice_ && own.isData && !isFloating(own)) return known_[index] = false;
    if (sums_.contains(index)) {
        const bool isSum = own.name == "add" || index == size() - 1;
        return known_[index] =
                   areAll(&Frontier::isKnown) && (!isSum || (isMatched(index) && areAll(&Frontier::isMatched)));
    }
    const bool handsOn = isCopy(index) || kindOf(own) == OperationKind::Scaling;
    return known_[index] = isMatched(index) || (handsOn && !inputs.empty() && areAll(&Frontier::isKnown)) ||
                           (own.isData && areAll(&Frontier::isKnown) && std::ranges::any_of(other_, isMultiple));
}

std::set<Index> Frontier::unknownBehind(std::vector<Index> waiting, bool isData) const {
    std::set<Index> cone;
    while (!waiting.empty()) {
        const Index index = waiting.back();
        waiting.pop_back();
        // The wrong value itself is never known, even where it is a multiple of the right one.
        if (own_[index].isData != isData || (index != size() - 1 && isKnown(index)) || !cone.insert(index).second)
            continue;
        std::ranges::copy(dataInputs(index), std::back_inserter(waiting));
    }
    return cone;
}

std::vector<Index> Frontier::onInput() const {
    std::vector<Index> found;
    for (const Index index : cone_) {
        if (std::ranges::none_of(dataInputs(index), [&](Index input) { return cone_.contains(input); }))
            found.push_back(index);
    }
    // An operation that only lets the rounding before it grow a little is a poor suspect.
    std::ranges::stable_partition(
        found, [&](Index index) { return !own_[index].name.empty() && distanceOf(index) > 2 * toleranceFor(index); });
    if (isChoice_) std::ranges::stable_partition(found, [&](Index index) { return isFloating(own_[index]); });
    return found;
}

std::vector<Index> Frontier::onTablesOf(std::span<const Index> readers) const {
    std::vector<Index> tables;
    for (const Index reader : readers) {
        const bool takesWeight = kindOf(own_[reader]) == OperationKind::Product && weightOf(reader);
        for (const Index input : own_[reader].inputs) {
            if (!takesWeight && own_[reader].isData && isFloating(own_[input])) tables.push_back(input);
        }
    }
    const std::set<Index> cone = unknownBehind(tables, false);
    std::vector<Index> found;
    for (const Index index : cone) {
        if (std::ranges::none_of(own_[index].inputs, [&](Index input) { return cone.contains(input); }))
            found.push_back(index);
    }
    return found;
}

std::vector<Index> Frontier::movesBehind(Index index) const {
    std::set<Index> found;
    for (std::vector<Index> waiting{index}; !waiting.empty();) {
        const Index each = waiting.back();
        waiting.pop_back();
        if (found.insert(each).second && (isCopy(each) || kindOf(own_[each]) == OperationKind::Scaling))
            std::ranges::copy(dataInputs(each), std::back_inserter(waiting));
    }
    return {found.rbegin(), found.rend()};
}

bool Frontier::dependsOn(Index later, Index earlier) const {
    std::vector<bool> reached(own_.size());
    reached[earlier] = true;
    for (Index index = earlier + 1; index <= later; ++index)
        reached[index] = std::ranges::any_of(own_[index].inputs, [&](Index input) { return reached[input]; });
    return later > earlier && reached[later];
}

std::optional<Index> Frontier::weightBehind(Index index) const {
    constexpr int kDeepest = 6;
    for (int depth = 0; depth < kDeepest && !own_[index].isData; ++depth) {
        if (!own_[index].weight.empty()) return index;
        if (own_[index].inputs.empty()) break;
        index = own_[index].inputs[0];
    }
    return std::nullopt;
}

std::optional<Index> Frontier::weightOf(Index reader) const {
    for (const Index input : own_[reader].inputs) {
        if (const auto weight = own_[input].isData ? std::nullopt : weightBehind(input)) return weight;
    }
    return std::nullopt;
}

}  // namespace genscope
