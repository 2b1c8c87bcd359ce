#pragma once

#include "core/target/target.h"

/// A tensor to look at, wherever its values lie.
namespace genscope {

/// The most values that are brought here at once, to be compared, pinned or patched in.
inline constexpr int64_t kMostWholeValues = int64_t{1} << 27;

class OpenTensor {
public:
    /// It stays in the target, which must not be stepping while it is read.
    OpenTensor(const std::shared_ptr<Target>& target, Place place, const std::string& path,
               const Progress& progress = {});
    OpenTensor(StepItem item, FloatArray values);

    const StepItem& item() const { return item_; }

    FloatArray read(const TensorWindow& window, const Progress& progress = {}) const;
    TensorFigures figures(const Progress& progress = {}) const;
    /// Throws `InputError` if it has more than `most` values.
    FloatArray whole(const Progress& progress = {}, int64_t most = kMostWholeValues) const;

private:
    std::shared_ptr<Target> target() const;

    std::weak_ptr<Target> target_;
    Place place_;
    StepItem item_;
    std::optional<HeldTensor> held_;
};

/// `a` less `b`, where both have values. The last positions are set side by side, and the first entries of other axes.
OpenTensor differenceOf(const OpenTensor& a, const OpenTensor& b, const Progress& progress = {});

/// The one tensor of floats in FILE[:KEY], of any format that embeddings may have.
FloatArray readArray(const std::string& fileAndKey);
OpenTensor openTensorFile(const std::string& fileAndKey);

/// A tensor to write when its step has been taken.
struct TensorExport {
    int64_t step = 0;
    std::string path;
    Path file;

    /// From STEP:PATH=OUT.npy.
    static TensorExport parse(const std::string& text);
};

}  // namespace genscope
