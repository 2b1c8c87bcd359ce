#include "core/session/opening.h"

#include <fstream>
#include <list>
#include <mutex>

#include "core/base/scratch.h"
#include "core/io/file_kind.h"
#include "core/io/zip_archive.h"

namespace genscope {
namespace {

const Path& newLastingFolder() {
    static std::mutex mutex;
    static std::list<ScratchFolder> folders;
    const std::scoped_lock lock(mutex);
    return folders.emplace_back().path();
}

}  // namespace

Path traceFileOf(const Path& file) {
    // A run of several ranks has no trace under the very name that it was given.
    Path ofFirstRank = Path(file).replace_extension(".rank0" + file.extension().string());
    if (!isPresent(file) && isPresent(ofFirstRank)) return ofFirstRank;
    if (!isZipFile(file)) return file;
    const ZipArchive archive{MappedFile(file)};
    const auto entry = traceEntryOf(archive);
    if (!entry) throw InputError(file, "it is a zip archive, but not a genscope report: it holds no trace");
    // Under the archive's own name, so that messages and titles show that.
    Path unpacked = newLastingFolder() / file.filename();
    auto room = static_cast<int64_t>(std::filesystem::space(unpacked.parent_path()).available / 2);
    std::ofstream out(unpacked, std::ios::binary);
    archive.stream(*entry, SIZE_MAX, [&](std::string_view block) {
        room -= std::ssize(block);
        if (room < 0 || !(out << block))
            throw InputError(file, "its trace is too large for the free space in the temporary folder");
    });
    if (!out.flush()) throw InputError(file, "its trace cannot be unpacked into the temporary folder");
    return unpacked;
}

bool isNameOfTrace(const Path& file) {
    return file.extension() == ".gstrace" || file.extension() == ".zip";
}

ssh::RemoteHost::Followed fetchTrace(Host& host, const Path& file, const Progress& progress) {
    auto* remote = dynamic_cast<ssh::RemoteHost*>(&host);
    if (remote == nullptr) return {file};
    remote->connect(progress);
    return remote->follow(file, newLastingFolder(), progress);
}

std::shared_ptr<TraceReader> openTrace(const Path& file, std::optional<int64_t> branch,
                                       std::optional<int64_t> request) {
    const Path path = traceFileOf(file);
    try {
        auto trace = std::make_shared<TraceReader>(path, branch.value_or(0), request);
        const int64_t about = trace->session().focus.value_or(ReportFocus()).branch;
        return branch || about == 0 ? trace : std::make_shared<TraceReader>(path, about, request);
    } catch (const InputError& error) {
        if (path == file) throw;
        throw InputError(file, error.cause());
    }
}

}  // namespace genscope
