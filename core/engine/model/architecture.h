#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/engine/device/operands.h"

/// A model as data: which modules it has, their sizes, and the names of their weights. A family fills this in from a
/// config, and knows nothing of devices, caches or traces.
///
/// Name the type of a nested spec (`.up = LinearSpec{...}`) if a later initialiser can throw: with bare braces, GCC 12
/// destroys it twice.
namespace genscope {

/// `name.weight` is [out, in].
struct LinearSpec {
    std::string name;
    int64_t in = 0;
    int64_t out = 0;
    bool bias = false;
    bool transposed = false;  // stored as [in, out]
    int64_t fusedIndex = 0;   // the stored weight stacks `fusedCount` of these
    int64_t fusedCount = 1;
};

struct NormSpec {
    enum class Kind : std::uint8_t { Rms, RmsPlusOne, Layer };

    std::string name;
    int64_t width = 0;
    double epsilon = 0;
    Kind kind = Kind::Rms;
    int64_t groups = 1;
};

struct RopeSpec {
    std::vector<float> frequencies;  // [position axes, head_dim / 2]
    int64_t axes = 1;
    double scale = 1;
    int64_t stretchedContext = 0;  // how far scaling lets it reach; configs often keep the unscaled figure
};

struct AttentionSpec {
    std::string name;
    int64_t heads = 0;
    int64_t kvHeads = 0;
    int64_t headDim = 0;
    double scale = 1;
    LinearSpec query, key, value, output;
    std::optional<NormSpec> queryNorm, keyNorm;
    bool normsByHead = false;  // transformers gives those two [rows, heads, fed, head_dim]
    std::optional<RopeSpec> rope;
    std::optional<int64_t> window;
};

struct MlpSpec {
    std::string name;
    std::optional<LinearSpec> gate;
    LinearSpec up, down;
    Activation activation = Activation::Silu;
    std::string activationModule = "act_fn";
};

/// What both generations of Mamba have. The weights have their usual names under `name`.
struct SsmSpec {
    std::string name;
    int64_t width = 0;
    int64_t heads = 0;
    int64_t headDim = 1;
    int64_t state = 0;
    int64_t groups = 1;
    int64_t kernel = 0;
    bool bias = false;
    bool convolutionBias = true;
    Activation activation = Activation::Silu;

    int64_t inner() const { return heads * headDim; }
};

/// Each channel is a head of width 1.
struct MambaSpec {
    SsmSpec ssm;
    int64_t stepRank = 0;
};

struct Mamba2Spec {
    SsmSpec ssm;
    NormSpec gatedNorm;
    double minStep = 0;
    double maxStep = 0;
};

/// DeepSeek-V3's routing: sigmoid scores, a bias that counts only for choosing, and the best groups first.
struct MoeSpec {
    std::string name;
    int64_t width = 0;
    std::vector<MlpSpec> experts;
    MlpSpec shared;
    std::optional<LinearSpec> toLatent, fromLatent;
    int64_t expertsPerToken = 1;
    int64_t groups = 1;
    int64_t groupsPerToken = 1;
    bool normalizeWeights = true;
    double weightScale = 1;
};

using ModuleSpec = std::variant<AttentionSpec, MlpSpec, MambaSpec, Mamba2Spec, MoeSpec>;

/// hidden += after(module(before(hidden)))
struct SublayerSpec {
    NormSpec before;
    ModuleSpec module;
    std::optional<NormSpec> after;
};

struct LayerSpec {
    std::string name;
    std::vector<SublayerSpec> sublayers;
};

struct Architecture {
    std::string family;
    std::vector<std::string> prefixes;  // tried in turn before every name, and then the bare name
    std::string stack;                  // transformers' name for the decoder, if the first prefix is not that
    std::vector<std::string> skipped;   // parts of the names of tensors that are not the language model's weights
    int64_t width = 0;
    int64_t vocabulary = 0;
    std::optional<int64_t> context;
    std::vector<int64_t> eosIds;

    std::string embedding;
    double embeddingScale = 1;
    std::optional<std::string> learnedPositions;
    std::vector<LayerSpec> layers;
    bool residualInFloat32 = false;
    NormSpec finalNorm;
    bool tied = false;  // `lm_head` may be left out
    std::optional<double> logitCap;
};

}  // namespace genscope
