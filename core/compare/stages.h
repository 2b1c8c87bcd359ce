#pragma once

#include "core/compare/probes.h"

/// Finds the first part of a model that adds an error of its own.
///
/// In half precision a fault in one part moves the residual stream by little more than rounding does. So what each part
/// adds is compared, and a part is wrong if it is much further off than all that came before it.
namespace genscope {

/// Something that two models both compute at each position.
struct Stage {
    enum class Kind : std::uint8_t { Input, Part, Layer, Logits };

    Kind kind;
    std::string name;  // in the second model
    int64_t layerInA = 0;
    int64_t layerInB = 0;
    int64_t partInA = 0;  // among those of all layers
    int64_t partInB = 0;
    bool followsExperts = false;  // or is one, so a near tie in routing can throw a position off
    bool isFirstInLayer = false;  // so it holds any attention that the layer has

    bool isInLayer() const { return kind == Kind::Part || kind == Kind::Layer; }
};

/// In the order in which they are computed. Layers are paired by their attention or recurrence, so a model that makes
/// two layers of each still fits.
std::vector<Stage> stagesOf(const ModelInfo& a, const ModelInfo& b);

/// One for each stage, and NaN for those that either side lacks, as both do the input.
std::vector<float> distancesAt(std::span<const Stage> stages, const Probes& a, const Probes& b);

/// One position that two computations share.
struct StageSample {
    std::span<const float> distances;
    int64_t sequence = 0;
    int64_t position = 0;
    bool isDecoded = false;  // it was fed after a cached past
};

/// How far apart rounding alone puts a model's first part, in the coarser of these dtypes and with weights that are
/// rounded by this much.
float noiseOf(const std::string& dtypeOfA, const std::string& dtypeOfB, float weightError = 0);

struct WrongStage {
    size_t stage = 0;
    float distance = 0;  // the median over the samples that show it
    float noise = 0;     // of the stages before it
    float limit = 0;
    std::vector<size_t> samples;  // that are over the limit, in order
    bool buildsUp = false;        // no stage stands out, and the figures are those of all stages
};

struct StageErrors {
    std::vector<float> typical;  // by stage: the median distance, of the wrong samples if there are any
    std::vector<float> limits;
    std::optional<WrongStage> first;
    bool hasOtherStreams = false;  // the layers' outputs are not the same quantity, and were left out
};

/// Some parts magnify rounding by far, as attention does where its scores are huge. This raises `floors`, which has
/// one for each stage, to what was measured for the first model or for the second.
void raiseFloors(std::vector<float>& floors, std::span<const Stage> stages, const Rounding& rounding, bool isOfFirst);

StageErrors judgeStages(std::span<const Stage> stages, std::span<const StageSample> samples, float noise,
                        std::span<const float> floors = {});

/// NaN if there are none. NaNs among them do not count.
float medianOf(std::vector<float> values);

}  // namespace genscope
