#include "core/session/tensors.h"

#include <algorithm>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/io/embeddings.h"
#include "core/io/tensor_file.h"

namespace genscope {

OpenTensor::OpenTensor(const std::shared_ptr<Target>& target, Place place, const std::string& path,
                       const Progress& progress)
    : target_(target), place_(place), item_(target->tensor(place, path, progress)) {}

OpenTensor::OpenTensor(StepItem item, FloatArray values) : item_(std::move(item)) {
    values.shape = item_.shape;
    held_.emplace(std::move(values));
}

std::shared_ptr<Target> OpenTensor::target() const {
    if (auto alive = target_.lock()) return alive;
    throw InputError(item_.path, "its model is no longer loaded");
}

FloatArray OpenTensor::read(const TensorWindow& window, const Progress& progress) const {
    if (held_) return held_->read(window, progress);
    FloatArray found = target()->read(place_, item_.path, window, progress);
    Shape due;
    for (const AxisWindow& axis : window) due.push_back(axis.size());
    if (checkedCount(due) != std::ssize(found.values)) throw InputError(item_.path, "its shape has changed");
    found.shape = due;
    return found;
}

TensorFigures OpenTensor::figures(const Progress& progress) const {
    return held_ ? held_->figures(progress) : target()->figures(place_, item_.path, progress);
}

FloatArray OpenTensor::whole(const Progress& progress, int64_t most) const {
    if (const int64_t count = checkedCount(item_.shape).value(); count > most) {
        throw InputError(item_.path, fmt::format("it takes {} as float32, and the most for this is {}",
                                                 formatBytes(4 * count), formatBytes(4 * most)));
    }
    return read(wholeWindow(item_.shape), progress);
}

OpenTensor differenceOf(const OpenTensor& a, const OpenTensor& b, const Progress& progress) {
    StepItem item = a.item();
    const Shape& other = b.item().shape;
    TensorWindow ours;
    TensorWindow theirs;
    for (size_t axis = 0; axis < item.shape.size(); ++axis) {
        const std::string& name = item.axes[axis];
        const bool mayDiffer = name == "position" || name == "slot";
        if (other.size() != item.shape.size() || (other[axis] != item.shape[axis] && !mayDiffer)) {
            throw InputError(item.path, fmt::format("it is {}, and the other is {}", formatShape(a.item().shape),
                                                    formatShape(other)));
        }
        // A window slides, so slots go by their numbers.
        const int64_t lead = name == "position"                              ? other[axis] - item.shape[axis]
                             : name == "slot" && b.item().axes[axis] == name ? item.origin[axis] - b.item().origin[axis]
                                                                             : 0;
        const Range own{std::max<int64_t>(-lead, 0), std::min(item.shape[axis], other[axis] - lead)};
        if (own.size() <= 0) throw InputError(item.path, fmt::format("the two have no {} in common", name));
        ours.push_back({own});
        theirs.push_back({{own.begin + lead, own.end + lead}});
        item.origin[axis] += own.begin;
        item.shape[axis] = own.size();
    }
    if (checkedCount(item.shape) > kMostWholeValues) throw InputError(item.path, "it is too large to be subtracted");
    const FloatArray subtrahend = b.read(theirs, progress);
    FloatArray values = a.read(ours, progress);
    // Equal infinities, as in a mask, are no difference.
    std::ranges::transform(values.values, subtrahend.values, values.values.begin(),
                           [](float first, float second) { return first == second ? 0 : first - second; });
    item.peak = peakOf(values.values);
    return {std::move(item), std::move(values)};
}

FloatArray readArray(const std::string& fileAndKey) {
    const EmbeddingSource source = EmbeddingSource::parse(fileAndKey);
    StoredTensors tensors = readTensorFile(source.file, 0);
    std::erase_if(tensors, [&](const auto& each) {
        return !each.second.holdsFloats() || each.first != source.key.value_or(each.first);
    });
    if (tensors.empty())
        throw InputError(source.file, "it holds no tensor of floats" + (source.key ? " called " + *source.key : ""));
    const auto& [key, stored] = *tensors.begin();
    if (tensors.size() > 1)
        throw InputError(source.file, fmt::format("it holds several tensors. Add the name of one, such as :{}", key));
    if (checkedCount(stored.shape) > kMostWholeValues) throw InputError(source.file, "its tensor is too large");
    return {stored.shape, stored.toFloats()};
}

OpenTensor openTensorFile(const std::string& fileAndKey) {
    FloatArray values = readArray(fileAndKey);
    StepItem item{.path = Path(fileAndKey).filename(), .dtype = nameOf(DType::Float32), .shape = values.shape};
    item.axes.resize(item.shape.size());
    item.origin.resize(item.shape.size());
    return {std::move(item), std::move(values)};
}

TensorExport TensorExport::parse(const std::string& text) {
    const size_t colon = text.find(':');
    const size_t equals = text.find('=', colon);
    const auto step = parseInteger(text.substr(0, colon));
    if (!step || *step < 0 || equals == std::string::npos || equals == colon + 1 || equals + 1 == text.size())
        throw InputError("--tensor " + text, "expected STEP:PATH=OUT.npy, such as 0:model.layers.3.mlp=mlp.npy");
    return {*step, text.substr(colon + 1, equals - colon - 1), text.substr(equals + 1)};
}

}  // namespace genscope
