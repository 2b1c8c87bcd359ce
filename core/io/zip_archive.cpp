#include "core/io/zip_archive.h"

#include <array>

#include <fmt/format.h>
#include <zip.h>

#include "core/base/strings.h"

namespace genscope {
namespace {

constexpr int64_t kMaxEntryBytes = 4'000'000'000;

}  // namespace

ZipArchive::ZipArchive(const MappedFile& file) : file_(file) {
    zip_error_t error;
    zip_error_init(&error);
    zip_source_t* source = zip_source_buffer_create(file.bytes().data(), file.bytes().size(), 0, &error);
    zip_t* archive = source != nullptr ? zip_open_from_source(source, ZIP_RDONLY, &error) : nullptr;
    const std::string problem = zip_error_strerror(&error);
    zip_error_fini(&error);
    if (archive == nullptr) {
        zip_source_free(source);
        throw InputError(path(), "the zip archive is damaged or cut short: " + problem);
    }
    archive_ = std::shared_ptr<zip>(archive, zip_discard);
}

std::vector<std::string> ZipArchive::names() const {
    std::vector<std::string> names;
    for (zip_int64_t index = 0; index < zip_get_num_entries(archive_.get(), 0); ++index) {
        if (const char* name = zip_get_name(archive_.get(), index, 0)) names.emplace_back(name);
    }
    return names;
}

bool ZipArchive::has(const std::string& name) const {
    return zip_name_locate(archive_.get(), name.c_str(), 0) >= 0;
}

Bytes ZipArchive::read(const std::string& name) const {
    zip_stat_t status{};
    if (zip_stat(archive_.get(), name.c_str(), 0, &status) == 0 && status.size > kMaxEntryBytes) {
        throw InputError(path(), fmt::format("\"{}\" unpacks to more than {}", name, formatBytes(kMaxEntryBytes)));
    }
    // libzip checks the checksum only when a read runs into the entry's end.
    return readStart(name, status.size + 1);
}

Bytes ZipArchive::readStart(const std::string& name, size_t count) const {
    const auto fail = [&](const char* problem) {
        throw InputError(path(), fmt::format("\"{}\" cannot be unpacked: {}", name, problem));
    };
    const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> entry(zip_fopen(archive_.get(), name.c_str(), 0),
                                                                   zip_fclose);
    if (!entry) fail(zip_strerror(archive_.get()));

    // Grown as bytes arrive, since the size that the archive claims may be false.
    const auto content = std::make_shared<std::string>();
    std::array<char, 1 << 16> block{};
    while (content->size() < count) {
        const zip_int64_t got = zip_fread(entry.get(), block.data(), std::min(block.size(), count - content->size()));
        if (got < 0) fail(zip_file_strerror(entry.get()));
        if (got <= 0) break;
        content->append(block.data(), got);
    }
    return {*content, content};
}

}  // namespace genscope
