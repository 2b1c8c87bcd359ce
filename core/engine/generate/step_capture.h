#pragma once

#include <set>

#include "core/engine/generate/loaded_model.h"
#include "core/io/stored_tensor.h"
#include "core/trace/held_tensor.h"

namespace genscope {

/// What one pass computed, as a tree of items. It lists them all, and keeps the values of those that it has room for.
class StepCapture {
public:
    /// It keeps the `wanted` tensors whatever their size, and `room` bytes of the others.
    StepCapture(std::shared_ptr<const LoadedModel> model, const std::vector<std::string>& wanted, int64_t room);
    StepCapture(const StepCapture&) = delete;
    StepCapture& operator=(const StepCapture&) = delete;

    /// For the pass, which must not outlive this.
    PassObserver observer();
    /// After the pass. It adds the weights.
    void finish(const StepOutline& step);

    const StepItems& items() const { return items_; }
    /// Throws `InputError` unless that path has a tensor.
    const StepItem& item(const std::string& path) const { return items_.items[indexOf(path)]; }
    /// Nothing if there was no room for it.
    std::optional<HeldTensor> values(const std::string& path);

private:
    struct Weighing {
        MaskRecord mask;
        double scale = 1;
    };

    int64_t indexOf(const std::string& path) const;
    int64_t moduleAt(const std::string& path);
    int64_t add(StepItem item);
    void take(const Shown& shown);
    void takeAttention(const AttentionCall& call);
    FloatArray attentionWeights(int64_t index) const;

    std::shared_ptr<const LoadedModel> model_;
    std::set<std::string> wanted_;
    int64_t room_;
    StepItems items_;
    std::map<std::string, int64_t> indices_;  // by path
    std::map<int64_t, std::shared_ptr<std::vector<float>>> values_;
    std::map<int64_t, Weighing> weighings_;  // of attention weights, which are computed when they are asked for
    std::map<int64_t, StoredTensor> weights_;
    std::string lastModule_;
    std::source_location lastLine_;
};

}  // namespace genscope
