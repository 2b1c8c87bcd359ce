#pragma once

#include "core/engine/model/families/families.h"
#include "core/engine/model/families/rope.h"

/// What several families share.
namespace genscope::families {

Activation readActivation(const Config& config, const std::string& key, const std::string& fallback);

/// Of layers or experts, each of which costs memory before any weight is checked.
int64_t readModuleCount(const Config& config, const std::string& key, int64_t fallback);

/// With the projections `q_proj`, `k_proj`, `v_proj` and `o_proj`, and no bias.
AttentionSpec attentionSpec(const Config& config, const std::string& name, int64_t width, int64_t heads,
                            int64_t kvHeads, int64_t headDim);

/// The layout of Llama and its descendants. A family sets its defaults, calls `read`, and then `layer` for each.
struct LlamaLayout {
    int64_t vocabulary = 32000;
    int64_t width = 4096;
    int64_t mlpWidth = 11008;
    int64_t layerCount = 32;
    int64_t heads = 32;
    std::optional<int64_t> kvHeads;  // as many as the heads
    std::optional<int64_t> headDim;  // width ÷ heads
    int64_t context = 2048;
    double theta = 10000;
    bool tied = false;
    std::vector<int64_t> eosIds;
    const char* activationKey = "hidden_act";
    const char* activation = "silu";
    NormSpec::Kind normKind = NormSpec::Kind::Rms;

    bool qkvBias = false;
    bool outputBias = false;
    bool mlpBias = false;
    bool normsQueriesAndKeys = false;

    Config config;

    /// Replaces the defaults with the config's values. The result has no layers yet.
    Architecture read(const Config& source);
    RopeSpec rope() const;
    NormSpec norm(const std::string& name, int64_t size) const;
    LayerSpec layer(int64_t index, const RopeSpec& rotation, std::optional<int64_t> window = {}) const;

    /// By `layer_types`; `otherwise` if the config has none.
    bool slides(int64_t index, bool otherwise) const;
};

/// The layers of Qwen2 and Qwen3, whose window counts only with `use_sliding_window`.
Architecture readQwen(const Config& config, LlamaLayout layout);

/// Mamba and Mamba-2 without their layers, which `addMambaLayer` adds.
Architecture mambaStack(const Config& config, int64_t vocabulary, int64_t width, bool tied);
void addMambaLayer(Architecture& architecture, ModuleSpec mixer);
std::string nextMixerName(const Architecture& architecture);

/// Checks the groups, and reads the limits on dt from `limitKey`.
Mamba2Spec mamba2Spec(const Config& config, const SsmSpec& ssm, double epsilon, const std::string& limitKey);

}  // namespace genscope::families
