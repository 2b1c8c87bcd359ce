#include "app/cli/tensor_files.h"

#include <fmt/format.h>

#include "core/base/log.h"
#include "core/io/npy.h"

namespace genscope::cli {

TensorFiles::TensorFiles(const RunArguments& arguments) {
    std::ranges::transform(arguments.tensors, std::back_inserter(wanted_), TensorExport::parse);
}

std::vector<std::string> TensorFiles::paths(std::optional<int64_t> step) const {
    std::vector<std::string> found;
    for (const TensorExport& each : wanted_) {
        if (each.step == step.value_or(each.step)) found.push_back(each.path);
    }
    return found;
}

void TensorFiles::write(int64_t step, const std::function<OpenTensor(const std::string&)>& open) {
    stepsSeen_.insert(step);
    for (const TensorExport& each : wanted_) {
        if (each.step != step) continue;
        const OpenTensor tensor = open(each.path);
        if (!tensor.item().wholeShape.empty())
            log::warn(each.path + " is too large to keep, so only its last positions are written");
        writeNpy(each.file, tensor.read(wholeWindow(tensor.item().shape)));
    }
}

void TensorFiles::write(const std::shared_ptr<Target>& target, Place place) {
    write(place.step, [&](const std::string& path) { return OpenTensor(target, place, path); });
}

void TensorFiles::requireAllWritten() const {
    for (const TensorExport& each : wanted_) {
        if (stepsSeen_.contains(each.step)) continue;
        throw InputError(each.file, fmt::format("it was not written, because the run took no step {}", each.step));
    }
}

}  // namespace genscope::cli
