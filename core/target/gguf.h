#pragma once

#include "core/base/progress.h"
#include "core/compare/settings.h"
#include "core/target/child.h"

/// GGUF files, which a Python reads with the makers' own package.
namespace genscope {

/// What a conversion got wrong.
struct Conversion {
    std::vector<Difference> differences;  // `a` is the source's
    std::vector<Finding> faults;          // the weights first; each has the kind of its difference for a rule
    std::vector<std::string> notes;
    std::vector<std::string> unjudged;  // why the lack of a fault would not show that the file is right
};

/// It keeps its Python between questions, since that takes seconds to import its libraries.
class GgufReader {
public:
    /// An empty `python` is found.
    explicit GgufReader(Host& host, std::string python = "") : host_(host), python_(std::move(python)) {}

    ModelInfo inspect(const Path& file);
    /// `source` is a checkpoint's folder, or another GGUF file.
    Conversion compare(const Path& source, const Path& file, const Progress& progress);
    /// A checkpoint in the host's cache, with the file's weights. All else is that of the checkpoint `source`, or
    /// without one, what the file describes.
    Path unpack(const Path& file, const Path& source, const Progress& progress);

private:
    Message ask(const std::string& what, const Path& file, const Path& source, const Progress& progress);

    Host& host_;
    std::string python_;
    std::unique_ptr<Child> child_;
};

}  // namespace genscope
