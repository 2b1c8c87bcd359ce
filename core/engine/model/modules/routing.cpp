#include "core/engine/model/modules/routing.h"

#include <cmath>
#include <numeric>

namespace genscope {
namespace {

/// The indices of the largest values, in `order`, which has room for all. A NaN ranks first, and a tie goes to the
/// lower index.
std::span<const int64_t> largest(std::span<const float> values, int64_t count, std::span<int64_t> order) {
    order = order.first(values.size());
    const auto best = order.first(std::min<size_t>(count, order.size()));
    std::iota(order.begin(), order.end(), 0);
    std::ranges::partial_sort(order, best.end(), {}, [&](int64_t index) {
        return std::pair(std::isnan(values[index]) ? -HUGE_VALF : -values[index], index);
    });
    return best;
}

/// Rules out the experts of all but the best groups. A group is as good as its two best experts.
void keepBestGroups(std::span<float> merits, const MoeSpec& spec, std::span<int64_t> order, Workspace& workspace) {
    const Workspace::Scope scope(workspace);
    const auto groupMerits = workspace.takeOnHost<float>(spec.groups);
    const int64_t size = std::ssize(merits) / spec.groups;
    for (int64_t group = 0; group < spec.groups; ++group) {
        const auto members = merits.subspan(group * size, size);
        groupMerits[group] = 0;
        for (const int64_t best : largest(members, 2, order)) groupMerits[group] += members[best];
    }
    const auto kept = largest(groupMerits, spec.groupsPerToken, order);
    for (int64_t expert = 0; expert < std::ssize(merits); ++expert) {
        if (std::ranges::count(kept, expert / size) == 0) merits[expert] = -HUGE_VALF;
    }
}

}  // namespace

Routing::Routing(std::span<const float> logits, std::span<const float> bias, const MoeSpec& spec, Workspace& workspace)
    : perPosition_(std::min(spec.expertsPerToken, std::ssize(bias))) {
    const int64_t experts = std::ssize(bias);
    const int64_t positions = std::ssize(logits) / experts;
    experts_ = workspace.takeOnHost<int64_t>(positions * perPosition_);
    weights_ = workspace.takeOnHost<float>(positions * perPosition_);
    assignedPositions_ = workspace.takeOnHost<int64_t>(positions);
    assignedWeights_ = workspace.takeOnHost<float>(positions);
    const auto scores = workspace.takeOnHost<float>(experts);
    const auto merits = workspace.takeOnHost<float>(experts);
    const auto order = workspace.takeOnHost<int64_t>(experts);
    for (int64_t position = 0; position < positions; ++position) {
        for (int64_t expert = 0; expert < experts; ++expert) {
            scores[expert] = 1 / (1 + std::exp(-logits[position * experts + expert]));
            merits[expert] = scores[expert] + bias[expert];
        }
        keepBestGroups(merits, spec, order, workspace);
        const auto chosen = largest(merits, perPosition_, order);
        double total = 1e-20;
        for (const int64_t expert : chosen) total += scores[expert];
        for (int64_t rank = 0; rank < perPosition_; ++rank) {
            experts_[position * perPosition_ + rank] = chosen[rank];
            weights_[position * perPosition_ + rank] =
                static_cast<float>(scores[chosen[rank]] * spec.weightScale / (spec.normalizeWeights ? total : 1));
        }
    }
}

Assignment Routing::of(int64_t expert) const {
    size_t count = 0;
    for (int64_t choice = 0; choice < std::ssize(experts_); ++choice) {
        if (experts_[choice] != expert) continue;
        assignedPositions_[count] = choice / perPosition_;
        assignedWeights_[count++] = weights_[choice];
    }
    return {assignedPositions_.first(count), assignedWeights_.first(count)};
}

}  // namespace genscope
