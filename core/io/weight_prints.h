#pragma once

#include "core/base/progress.h"
#include "core/io/checkpoint.h"
#include "core/trace/records.h"

namespace genscope {

/// A checkpoint's weights, read a few megabytes at a time, so that memory does not grow with their size.
class StoredWeights {
public:
    explicit StoredWeights(const Path& folder);

    /// The same as the recorder takes of a model in memory.
    std::vector<WeightPrint> fingerprints(const Progress& progress) const;
    /// Whether some are in a quantised layout that only transformers can read.
    bool isPacked() const { return isPacked_; }
    /// Of the other's tensor from this one's, relative to its size. They must have the same shape.
    float errorOf(const std::string& name, const StoredWeights& other, const std::string& otherName) const;
    void requireUnchanged() const;

private:
    float scaleOf(const std::string& name) const;

    std::vector<FileWatch> watches_;
    StoredTensors tensors_;
    std::map<std::string, float> scales_;  // of ModelOpt's FP8
    bool isPacked_ = false;
};

}  // namespace genscope
