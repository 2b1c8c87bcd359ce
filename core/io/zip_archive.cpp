#include "core/io/zip_archive.h"

#include <array>
#include <cstring>

#include <fmt/format.h>
#include <zip.h>

#include "core/base/strings.h"

namespace genscope {
namespace {

/// For an entry that is compressed. NumPy's are unpacked only as far as their array goes.
constexpr int64_t kMaxUnpackedBytes = 256'000'000;

template <typename Integer>
Integer integerAt(std::string_view bytes, size_t at) {
    Integer value = 0;
    std::memcpy(&value, &bytes[at], sizeof value);
    return value;
}

/// libzip reads the whole directory when it opens an archive, so the count is taken from the records that end it.
size_t claimedEntries(std::string_view bytes) {
    constexpr size_t kTailBytes = (1 << 16) + 128;
    const std::string_view tail = bytes.substr(bytes.size() - std::min(bytes.size(), kTailBytes));
    const size_t end = tail.rfind("PK\5\6");
    if (end == std::string_view::npos || end + 22 > tail.size()) return 0;
    const bool isZip64 = end >= 76 && tail.substr(end - 76).starts_with("PK\6\6");
    return isZip64 ? integerAt<std::uint64_t>(tail, end - 76 + 32) : integerAt<std::uint16_t>(tail, end + 10);
}

/// Whether these bytes end with the local header of the entry `name`.
bool endsWithHeaderOf(std::string_view bytes, std::string_view name) {
    constexpr size_t kFixedBytes = 30;
    const size_t at = bytes.rfind("PK\3\4");
    if (at == std::string_view::npos || at + kFixedBytes > bytes.size()) return false;
    return bytes.substr(at + kFixedBytes).starts_with(name) &&
           at + kFixedBytes + name.size() + integerAt<std::uint16_t>(bytes, at + 28) == bytes.size();
}

}  // namespace

ZipArchive::ZipArchive(const MappedFile& file, Checksums checksums) : file_(file), checksums_(checksums) {
    requireTensorCount(path(), claimedEntries(file.bytes()));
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
    source_ = source;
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

/// libzip does not say where an entry's bytes lie, but reading the first of them leaves its source just past it.
std::optional<std::string_view> ZipArchive::locateStored(const std::string& name, size_t size) const {
    zip_int64_t past = 0;
    stream(name, 1, [&](std::string_view) { past = zip_source_tell(source_); });
    const std::string_view bytes = file_.bytes();
    if (past < 1 || past > std::ssize(bytes) || size > bytes.size() - (past - 1)) return std::nullopt;
    return endsWithHeaderOf(bytes.substr(0, past - 1), name) ? std::optional(bytes.substr(past - 1, size))
                                                             : std::nullopt;
}

Bytes ZipArchive::read(const std::string& name) const {
    zip_stat_t status{};
    const bool isStored = zip_stat(archive_.get(), name.c_str(), 0, &status) == 0 && status.comp_method == ZIP_CM_STORE;
    // libzip checks the checksum only when a read runs into the entry's end, hence the one byte more.
    if (const auto stored = isStored ? locateStored(name, status.size) : std::nullopt) {
        if (checksums_ == Checksums::Verify) stream(name, status.size + 1, [](std::string_view) {});
        return {*stored, file_.owner(), true};
    }
    if (status.size > (isStored ? file_.bytes().size() : kMaxUnpackedBytes)) {
        throw InputError(
            path(), isStored ? fmt::format("\"{}\" is cut short", name)
                             : fmt::format("\"{}\" unpacks to more than {}", name, formatBytes(kMaxUnpackedBytes)));
    }
    return readStart(name, status.size + 1);
}

Bytes ZipArchive::readStart(const std::string& name, size_t count) const {
    // Grown as bytes arrive, since the size that the archive claims may be false.
    const auto content = std::make_shared<std::string>();
    stream(name, count, [&](std::string_view block) { content->append(block); });
    return {*content, content};
}

void ZipArchive::stream(const std::string& name, size_t count,
                        const std::function<void(std::string_view)>& take) const {
    const auto fail = [&](const char* problem) {
        throw InputError(path(), fmt::format("\"{}\" cannot be unpacked: {}", name, problem));
    };
    const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> entry(zip_fopen(archive_.get(), name.c_str(), 0),
                                                                   zip_fclose);
    if (!entry) fail(zip_strerror(archive_.get()));
    // torch.save can be told to leave the checksums at 0. Such an entry's end is not run into, so none is checked.
    if (zip_stat_t status{}; zip_stat(archive_.get(), name.c_str(), 0, &status) == 0 && status.crc == 0)
        count = std::min<size_t>(count, status.size);
    std::array<char, 1 << 14> block{};
    while (count > 0) {
        const zip_int64_t got = zip_fread(entry.get(), block.data(), std::min(block.size(), count));
        if (got < 0) fail(zip_file_strerror(entry.get()));
        if (got <= 0) break;
        take({block.data(), static_cast<size_t>(got)});
        count -= got;
    }
}

}  // namespace genscope
