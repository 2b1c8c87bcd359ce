#pragma once

#include "core/compare/settings.h"
#include "core/target/host.h"
#include "core/base/progress.h"

/// GGUF files, which a Python reads with the makers' own package.
namespace genscope {

/// What a conversion got wrong.
struct Conversion {
    std::vector<Difference> differences;  // `a` is the source's
    std::vector<Finding> faults;          // the weights first; each has the kind of its difference for a rule
    std::vector<std::string> notes;
    std::vector<std::string> unjudged;  // why the lack of a fault would not show that the file is right
};

struct GgufReader {
    Host& host;
    std::string python;  // empty if it is to be found

    ModelInfo inspect(const Path& file) const;
    /// `source` is a checkpoint's folder, or another GGUF file.
    Conversion compare(const Path& source, const Path& file, const Progress& progress) const;
    /// A checkpoint in the host's cache, with the file's weights. All else is that of the checkpoint `source`, or
    /// without one, what the file describes.
    Path unpack(const Path& file, const Path& source, const Progress& progress) const;
};

}  // namespace genscope
