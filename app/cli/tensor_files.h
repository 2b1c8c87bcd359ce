#pragma once

#include <set>

#include "app/cli/commands.h"
#include "core/session/tensors.h"

namespace genscope::cli {

/// What `--tensor` asks of a run.
class TensorFiles {
public:
    explicit TensorFiles(const RunArguments& arguments);

    /// Those of one step, or of all.
    std::vector<std::string> paths(std::optional<int64_t> step = {}) const;

    /// Writes those of a step that has just been taken.
    void write(int64_t step, const std::function<OpenTensor(const std::string& path)>& open);
    void write(const std::shared_ptr<Target>& target, Place place);
    /// Once the run has been handed over. Throws `InputError` for a step that it never took.
    void requireAllWritten() const;

private:
    std::vector<TensorExport> wanted_;
    std::set<int64_t> stepsSeen_;
};

}  // namespace genscope::cli
