#include "core/compare/stages.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace genscope {
namespace {

// docs/comparing.md says how these were measured.
constexpr float kExactNoise = 2e-5F;
constexpr float kJump = 3;
constexpr float kUnrelated = 0.3F;
constexpr size_t kMany = 6;

/// The last layer of each run that starts with attention or a recurrence.
std::vector<int64_t> groupEnds(const ModelInfo& model) {
    std::vector<int64_t> ends;
    for (int64_t layer = 0; layer < std::ssize(model.layers); ++layer) {
        if (ends.empty() || !model.layers[layer].mask.empty()) ends.emplace_back();
        ends.back() = layer;
    }
    return ends;
}

int64_t partsBefore(const ModelInfo& model, int64_t layer) {
    int64_t count = 0;
    for (const LayerInfo& each : std::span(model.layers).first(layer)) count += std::ssize(each.parts);
    return count;
}

const Probe* probeOfLayer(const Probes& probes, int64_t layer) {
    const auto found = std::ranges::lower_bound(probes.layers, layer, {}, &Probe::layer);
    return found != probes.layers.end() && found->layer == layer ? &*found : nullptr;
}

/// Projections are linear, so those of what a layer adds are the differences of those of the stream.
float distanceOfAdded(const Probe& a, const Probe& b, const Probe* beforeA, const Probe* beforeB) {
    // The stream's own rounding would swamp a smaller addition.
    constexpr double kLeastShare = 0.1;
    if (beforeA == nullptr || !std::isfinite(a.norm + b.norm + beforeA->norm + beforeB->norm))
        return distanceBetween(a, b);
    double apart = 0;
    double size = 0;
    for (int64_t k = 0; k < kProjections; ++k) {
        const double inA = a.projection[k] - beforeA->projection[k];
        const double inB = b.projection[k] - beforeB->projection[k];
        apart += (inA - inB) * (inA - inB);
        size += (inA * inA + inB * inB) / 2;
    }
    const double least = kLeastShare * std::max({a.norm, b.norm, beforeA->norm, 1e-30F});
    return static_cast<float>(std::sqrt(apart / std::max(size, kProjections * least * least)));
}

/// How far off the stages so far have been. One noisy stage does not blind the search for good.
class Baseline {
public:
    explicit Baseline(float least) : least_(least) {}

    float value() const { return std::max({least_, kLasting * most_, std::ranges::max(recent_)}); }
    void add(float distance) {
        if (std::isnan(distance)) return;
        most_ = std::max(most_, recent_.at(count_++ % recent_.size()) = distance);
    }

private:
    static constexpr float kLasting = 0.6F;

    float least_;
    float most_ = 0;
    std::array<float, 9> recent_{};
    size_t count_ = 0;
};

using Group = std::vector<size_t>;

/// A fault may show only in one sequence, only in decode steps, or only late. The first group has them all.
std::vector<Group> groupsOf(std::span<const StageSample> samples) {
    std::vector<Group> groups(1);
    std::map<std::pair<int64_t, bool>, Group> alike;
    for (size_t index = 0; index < samples.size(); ++index) {
        groups[0].push_back(index);
        alike[{samples[index].sequence, samples[index].isDecoded}].push_back(index);
    }
    for (auto& [key, group] : alike) {
        if (group.size() >= 2 * kMany)
            groups.emplace_back(group.end() - static_cast<int64_t>(std::max(kMany, group.size() / 4)), group.end());
        if (group.size() > 1 && alike.size() > 1) groups.push_back(std::move(group));
    }
    return groups;
}

class StageJudge {
public:
    StageJudge(std::span<const Stage> stages, std::span<const StageSample> samples, float noise,
               std::span<const float> floors)
        : stages_(stages),
          samples_(samples),
          floors_(floors),
          groups_(groupsOf(samples)),
          noise_(noise),
          isExact_(noise <= kExactNoise) {
        for (const StageSample& sample : samples) furthest_ = std::max(furthest_, sample.position);
        // A rotary angle is rounded in proportion to its position.
        constexpr float kPerPosition = 1e-7F;
        noise_ += kPerPosition * static_cast<float>(furthest_);
    }

    StageErrors judge() {
        StageErrors errors;
        for (size_t stage = 0; stage < stages_.size(); ++stage) errors.typical.push_back(medianIn(groups_[0], stage));
        std::vector<Baseline> ofGroups(groups_.size(), Baseline(noise_));
        std::vector<float> ofSamples(samples_.size(), noise_);
        for (size_t stage = 0; stage < stages_.size(); ++stage) {
            if (errors.first) {
                errors.limits.push_back(errors.limits.back());
                continue;
            }
            errors.limits.push_back(limitOf(stage, ofGroups[0].value(), samples_.size()));
            if (isOtherQuantity(stage, errors)) {
                errors.hasOtherStreams |= stages_[stage].kind == Stage::Kind::Layer;
                dropped_.push_back(stage);
                continue;
            }
            errors.first = wrongIn(stage, ofGroups, ofSamples);
            if (errors.first) errors.limits.back() = errors.first->limit;
        }
        for (size_t stage = 0; errors.first && stage < stages_.size(); ++stage)
            errors.typical[stage] = medianIn(errors.first->samples, stage);
        for (const size_t stage : dropped_) errors.typical[stage] = NAN;
        if (errors.first && leavesNoMark(errors.typical)) errors.first.reset();
        if (!errors.first) errors.first = builtUp(errors.typical);

        return errors;
    }

private:
    float medianIn(const Group& group, size_t stage) const {
        std::vector<float> values;
        for (const size_t index : group) values.push_back(samples_[index].distances[stage]);
        return medianOf(std::move(values));
    }

    /// Huge attention scores magnify even float32's rounding, but not so far that the logits show it.
    bool leavesNoMark(const std::vector<float>& typical) const {
        constexpr float kMagnified = 1e-3F;
        return isExact_ && typical.back() <= noise_ / 4 &&
               std::ranges::none_of(typical, [](float each) { return each > kMagnified; });
    }

    /// An error that each layer adds a little to never jumps, so the run as a whole is held to its rounding too.
    std::optional<WrongStage> builtUp(const std::vector<float>& typical) const {
        constexpr float kOverMeasured = 4;
        constexpr float kOverAssumed = 12;
        constexpr float kLeast = 0.01F;
        const float measured = floors_.empty() ? 0 : medianOf({floors_.begin(), floors_.end()});
        const float limit =
            std::max(kLeast, measured > 0 ? kOverMeasured * (noise_ + measured) : kOverAssumed * noise_);
        const float distance = medianOf(typical);
        if (samples_.size() < kMany || !(distance > limit)) return std::nullopt;
        const auto first = std::ranges::find_if(typical, [&](float each) { return each > limit; });
        return WrongStage{static_cast<size_t>(first - typical.begin()), distance, noise_, limit, groups_[0], true};
    }

    /// Four projections measure one position only roughly, so few positions must be further off.
    float limitOf(size_t stage, float before, size_t count) const {
        // Embedding rows may have the rounding of a whole vision tower behind them.
        constexpr float kTower = 8;
        const float times = count >= kMany ? 1 : count > 2 ? 1.5F : count > 1 ? 2.5F : 5;
        // A part that magnifies rounding does so very unevenly.
        constexpr float kUnsteady = 0.04F;
        const float floor = stage < floors_.size() ? floors_[stage] : 0;
        const float noise = std::max(before, floor > std::max(kUnsteady, kJump * before) ? kJump * floor : floor);
        const float limit = kJump * times * noise * (stages_[stage].kind == Stage::Kind::Input ? kTower : 1);
        // Unrelated vectors are 140% apart.
        return std::min(limit, (count > 2 ? 0.6F : 1.0F) + noise);
    }

    /// A port's module may return something else than its namesake, such as the sum with the stream. It is then far
    /// off in each layer, while something later is not.
    bool isOtherQuantity(size_t stage, const StageErrors& errors) const {
        // No real error shrinks a hundredfold on its way.
        const float far = std::min(kUnrelated, 100 * errors.limits.back());
        const auto isFar = [&](size_t at) { return errors.typical[at] > far; };
        const auto isNear = [&](size_t at) { return errors.typical[at] <= errors.limits.back(); };
        if (!stages_[stage].isInLayer() || !isFar(stage)) return false;
        bool recurs = std::ranges::any_of(dropped_, [&](size_t at) { return stages_[at].kind == stages_[stage].kind; });
        bool agreesLater = false;
        const auto end = std::min<size_t>(stage + 4, stages_.size());
        for (size_t later = stage + 1; later < end; ++later) {
            recurs |= stages_[later].kind == stages_[stage].kind && isFar(later);
            agreesLater |= isNear(later) && (stages_[later].kind != Stage::Kind::Logits || isExact_ || recurs);
        }
        return agreesLater && (recurs || isExact_);
    }

    std::optional<WrongStage> wrongIn(size_t stage, std::vector<Baseline>& ofGroups,
                                      std::vector<float>& ofSamples) const {
        const bool mayFlip = stages_[stage].followsExperts && !isExact_;
        const float usual = ofGroups[0].value();
        const auto over = [&](const Group& group, float distance, float before, float limit) {
            WrongStage wrong{stage, distance, before, limit};
            std::ranges::copy_if(group, std::back_inserter(wrong.samples),
                                 [&](size_t index) { return samples_[index].distances[stage] > limit; });
            return wrong;
        };
        for (size_t number = 0; number < groups_.size(); ++number) {
            const Group& group = groups_[number];
            const auto count = static_cast<size_t>(std::ranges::count_if(
                group, [&](size_t index) { return !std::isnan(samples_[index].distances[stage]); }));
            const float before = std::max(usual, ofGroups[number].value());
            const float distance = medianIn(group, stage);
            const float limit = limitOf(stage, before, count);
            if (distance > limit && (!mayFlip || count >= kMany))
                return over(isExact_ ? groups_[0] : group, distance, before, limit);
            ofGroups[number].add(distance);
        }
        WrongStage wrong{stage, 0, usual, limitOf(stage, usual, 1)};
        std::vector<float> distances;
        for (size_t index = 0; index < samples_.size(); ++index) {
            const float distance = samples_[index].distances[stage];
            if (std::isinf(distance) || (!mayFlip && distance > limitOf(stage, std::max(usual, ofSamples[index]), 1))) {
                wrong.samples.push_back(index);
                distances.push_back(distance);
            }
            ofSamples[index] = std::fmax(ofSamples[index], distance);
        }
        wrong.distance = medianOf(std::move(distances));
        return wrong.samples.empty() ? std::nullopt : std::optional(wrong);
    }

    std::span<const Stage> stages_;
    std::span<const StageSample> samples_;
    std::span<const float> floors_;
    std::vector<Group> groups_;
    float noise_;
    bool isExact_;
    int64_t furthest_ = 0;
    std::vector<size_t> dropped_;
};

}  // namespace

float medianOf(std::vector<float> values) {
    std::erase_if(values, [](float value) { return std::isnan(value); });
    if (values.empty()) return NAN;
    const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
    std::ranges::nth_element(values, middle);
    return *middle;
}

std::vector<Stage> stagesOf(const ModelInfo& a, const ModelInfo& b) {
    std::vector<int64_t> inA = groupEnds(a);
    std::vector<int64_t> inB = groupEnds(b);
    if (a.layers.size() == b.layers.size() || inA.size() != inB.size()) {
        inA.clear();
        for (int64_t layer = 0; layer < std::min(std::ssize(a.layers), std::ssize(b.layers)); ++layer)
            inA.push_back(layer);
        inB = inA;
    }
    const auto isExperts = [](const ModuleInfo& block) { return block.kind == "moe"; };
    std::vector<Stage> stages{{Stage::Kind::Input, "the input"}};
    bool followsExperts = false;
    for (size_t index = 0; index < inA.size(); ++index) {
        const LayerInfo& ofA = a.layers[inA[index]];
        const LayerInfo& ofB = b.layers[inB[index]];
        followsExperts |= std::ranges::any_of(ofA.blocks, isExperts) || std::ranges::any_of(ofB.blocks, isExperts);
        for (int64_t part = 0; ofA.parts.size() == ofB.parts.size() && part < std::ssize(ofB.parts); ++part) {
            stages.push_back({Stage::Kind::Part, ofB.name + "." + ofB.parts[part], inA[index], inB[index],
                              partsBefore(a, inA[index]) + part, partsBefore(b, inB[index]) + part, followsExperts,
                              part == 0});
        }
        stages.push_back({Stage::Kind::Layer, ofB.name, inA[index], inB[index], 0, 0, followsExperts,
                          stages.back().kind != Stage::Kind::Part});
    }
    stages.push_back({.kind = Stage::Kind::Logits, .name = "the logits", .followsExperts = followsExperts});
    return stages;
}

std::vector<float> distancesAt(std::span<const Stage> stages, const Probes& a, const Probes& b) {
    std::vector<float> distances;
    const Probe* beforeA = nullptr;
    const Probe* beforeB = nullptr;
    for (const Stage& stage : stages) {
        float& distance = distances.emplace_back(NAN);
        if (stage.kind == Stage::Kind::Logits) {
            distance = distancesBetween({{}, a.logits}, {{}, b.logits}).logits.value_or(NAN);
        } else if (stage.kind == Stage::Kind::Part) {
            if (stage.partInA >= std::ssize(a.parts) || stage.partInB >= std::ssize(b.parts)) continue;
            const Probe& inA = a.parts[stage.partInA];
            const Probe& inB = b.parts[stage.partInB];
            if (!(inA.norm < 0) && !(inB.norm < 0)) distance = distanceBetween(inA, inB);
        } else if (stage.kind == Stage::Kind::Layer) {
            const Probe* inA = probeOfLayer(a, stage.layerInA);
            const Probe* inB = probeOfLayer(b, stage.layerInB);
            if (inA == nullptr || inB == nullptr) continue;
            distance = distanceOfAdded(*inA, *inB, std::exchange(beforeA, inA), std::exchange(beforeB, inB));
        }
    }
    return distances;
}

float noiseOf(const std::string& dtypeOfA, const std::string& dtypeOfB, float weightError) {
    const auto own = [](const std::string& dtype) {
        return dtype == "int8" ? 0.015F : dtype == "bfloat16" ? 0.008F : dtype == "float16" ? 0.0015F : kExactNoise;
    };
    return std::max({own(dtypeOfA), own(dtypeOfB), 1.5F * weightError});
}

void raiseFloors(std::vector<float>& floors, std::span<const Stage> stages, const Rounding& rounding, bool isOfFirst) {
    floors.resize(stages.size());
    float ofLayer = 0;
    for (size_t index = 0; index < stages.size(); ++index) {
        const Stage& stage = stages[index];
        const auto part = static_cast<size_t>(isOfFirst ? stage.partInA : stage.partInB);
        const auto layer = static_cast<size_t>(isOfFirst ? stage.layerInA : stage.layerInB);
        if (stage.kind == Stage::Kind::Part && part < rounding.parts.size()) {
            floors[index] = std::fmax(floors[index], rounding.parts[part]);
            ofLayer = std::max(ofLayer, floors[index]);
        } else if (stage.kind == Stage::Kind::Layer) {
            const bool hasNoParts = ofLayer == 0 && layer < rounding.layers.size();
            floors[index] = std::fmax(floors[index], hasNoParts ? rounding.layers[layer] : std::exchange(ofLayer, 0));
        }
    }
}

StageErrors judgeStages(std::span<const Stage> stages, std::span<const StageSample> samples, float noise,
                        std::span<const float> floors) {
    return StageJudge(stages, samples, noise, floors).judge();
}

}  // namespace genscope
