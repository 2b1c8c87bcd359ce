#include "core/io/file_kind.h"

#include <algorithm>
#include <fstream>
#include <set>

#include "core/io/checkpoint.h"
#include "core/io/embeddings.h"
#include "core/io/npy.h"
#include "core/io/safetensors.h"
#include "core/trace/database.h"

namespace genscope {
namespace {

/// Text that is largely digits, and is not one of the files that describe a model or its tokenizer.
bool holdsNumbers(const MappedFile& file) {
    constexpr size_t kSampled = 1 << 16;
    const std::string name = file.path().filename();
    if (name.ends_with("config.json") || name == "vocab.json" || name == "added_tokens.json") return false;
    const std::string_view start = file.bytes().substr(0, kSampled);
    const auto digits = std::ranges::count_if(start, [](char byte) { return byte >= '0' && byte <= '9'; });
    const auto letters = std::ranges::count_if(start, [](unsigned char byte) { return byte >= 'A'; });
    return digits > 2 * letters;
}

bool holdsTrace(const Path& path) try {
    return isZipFile(path) && traceEntryOf(ZipArchive(MappedFile(path)));
} catch (const InputError&) {
    return path.extension() == ".zip";
}

bool holdsTensors(const Path& path) {
    static const std::set<Path> kExtensions{".npy", ".npz", ".pt", ".pth", ".safetensors", ".csv", ".tsv"};
    if (kExtensions.contains(path.extension())) return true;
    try {
        const MappedFile file(path);
        return looksLikeNpy(file.bytes()) || looksLikeSafetensors(file.bytes()) || holdsNumbers(file);
    } catch (const InputError&) {
        return false;
    }
}

std::string magicOf(const Path& path) {
    // SQLite is asked first, since opening a trace by any other means would drop this process's locks on it.
    std::error_code ignored;
    if (!std::filesystem::is_regular_file(path, ignored) || isSqliteFile(path)) return "";
    std::string start(4, '\0');
    std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
    return start;
}

}  // namespace

bool isZipFile(const Path& path) {
    return ZipArchive::looksLikeOne(magicOf(path));
}

bool isGguf(const Path& path) {
    std::error_code ignored;
    return !std::filesystem::is_directory(path, ignored) && (path.extension() == ".gguf" || magicOf(path) == "GGUF");
}

std::optional<std::string> traceEntryOf(const ZipArchive& archive) {
    const std::vector<std::string> names = archive.names();
    const auto found = std::ranges::find(names, kTraceInReport, [](const Path& name) { return name.filename(); });
    return found == names.end() ? std::nullopt : std::optional(*found);
}

FileKind kindOfFile(const Path& path) {
    std::error_code ignored;
    if (std::filesystem::is_directory(path, ignored) || isGguf(path)) return FileKind::Model;
    if (isSqliteFile(path) || path.extension() == ".gstrace" || holdsTrace(path)) return FileKind::Trace;
    if (!isPresent(path)) {
        // A name in the Hugging Face cache, unless it reads as FILE[:KEY].
        const bool namesTensors = EmbeddingSource::parse(path).key || holdsTensors(path);
        return namesTensors ? FileKind::Embeddings : FileKind::Model;
    }
    const bool isOfAdapter =
        path.filename().string().starts_with("adapter_") && isPresent(path.parent_path() / "adapter_config.json");
    if (isOfAdapter && Config::read(path.parent_path() / "adapter_config.json").text("peft_type") == "LORA")
        return FileKind::Model;
    // Soft prompts are often kept beside their model, so being in its folder does not make a tensor file the model.
    const bool besideConfig = isPresent(path.parent_path() / "config.json");
    return besideConfig && (isWeightsFileName(path.filename()) || !holdsTensors(path)) ? FileKind::Model
                                                                                       : FileKind::Embeddings;
}

}  // namespace genscope
