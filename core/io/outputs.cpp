#include "core/io/outputs.h"

#include <algorithm>

#include <unistd.h>

#include "core/io/file_kind.h"
#include "core/io/npy.h"
#include "core/trace/database.h"

namespace genscope {
namespace {

/// A soft prompt has the same type and axes. NumPy ends no shape of several axes with a comma, and `writeNpy` does.
bool isOwnArray(const MappedFile& file, Range ranks) {
    if (!looksLikeNpy(file.bytes())) return false;
    const StoredTensor tensor = readNpy(file);
    return tensor.dtype == DType::Float32 && ranks.contains(std::ssize(tensor.shape)) &&
           file.bytes().substr(0, file.bytes().find('}')).ends_with(",), ");
}

bool isReportZip(const MappedFile& file) {
    const ZipArchive archive(file);
    const auto isOurs = [](const Path& name) {
        return name == kTraceInReport || name.stem() == "report" || name.extension() == ".svg" ||
               name.extension() == ".png";
    };
    return archive.has(kTraceInReport) && std::ranges::all_of(archive.names(), isOurs) &&
           archive.readStart("report.md", kMarkdownMark.size()).view == kMarkdownMark;
}

bool isOwnOutput(const Path& path, OutputKind kind) try {
    constexpr size_t kHeadBytes = 2048;
    if (kind == OutputKind::Trace || isSqliteFile(path)) return kind == OutputKind::Trace && isTraceFile(path);
    const MappedFile file(path);
    const std::string_view head = file.bytes().substr(0, kHeadBytes);
    switch (kind) {
        case OutputKind::Logits: return isOwnArray(file, {3, 4});
        case OutputKind::Tensor: return isOwnArray(file, {2, kMaxAxes + 1});
        case OutputKind::Markdown: return head.starts_with(kMarkdownMark);
        case OutputKind::Page: return head.starts_with("<!doctype html>") && head.find(kPageMark) != std::string::npos;
        case OutputKind::Zip: return isReportZip(file);
        default: return head.starts_with("\x89PNG") && head.find(kPictureMark) != std::string::npos;
    }
} catch (const InputError&) {
    return false;
}

const char* nounOf(OutputKind kind) {
    return kind == OutputKind::Trace     ? "a trace"
           : kind == OutputKind::Logits  ? "a file of logits that genscope wrote"
           : kind == OutputKind::Tensor  ? "a tensor that genscope wrote"
           : kind == OutputKind::Picture ? "a genscope screenshot"
                                         : "a genscope report";
}

}  // namespace

void requireReplaceable(const Path& file, OutputKind kind, std::span<const Path> inputs, bool force) {
    namespace fs = std::filesystem;
    std::error_code ignored;
    if (fs::is_directory(file, ignored)) throw InputError(file, "it cannot be written: it is a folder");
    const bool isStream = fs::is_other(file, ignored);
    const Path folder = fs::absolute(file).parent_path();
    if (::access((isStream ? file : folder).c_str(), W_OK) != 0)
        throw InputError(file, "it cannot be written: " + std::generic_category().message(errno));
    if (isStream || !fs::exists(file, ignored)) return;

    const auto isAmongInputs = [&](const Path& path) {
        return std::ranges::any_of(inputs, [&](const Path& input) { return fs::equivalent(path, input, ignored); });
    };
    const bool isOwn = fs::is_empty(file, ignored) || isOwnOutput(file, kind);
    if (isAmongInputs(file) || (!isOwn && isAmongInputs(folder)))
        throw InputError(file, "it is an input of this command, so it is left alone; choose another name");
    if (!isOwn && !force)
        throw NotOurs(
            file, std::string("it exists and is not ") + nounOf(kind) + ", so it is left alone; choose another name");
}

}  // namespace genscope
