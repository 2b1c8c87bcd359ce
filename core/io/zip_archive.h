#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/base/mapped_file.h"
#include "core/io/stored_tensor.h"

struct zip;
struct zip_source;

namespace genscope {

/// A zip file, as `torch.save` and `np.savez` write. Copies share the open archive.
class ZipArchive {
public:
    /// Skipping them leaves a checkpoint's gigabytes unread until they are used.
    enum class Checksums : std::uint8_t { Verify, Skip };

    static bool looksLikeOne(std::string_view bytes) {
        return bytes.starts_with("PK\3\4") || bytes.starts_with("PK\5\6");
    }

    explicit ZipArchive(const MappedFile& file, Checksums checksums = Checksums::Verify);

    const Path& path() const { return file_.path(); }
    std::vector<std::string> names() const;
    bool has(const std::string& name) const;

    /// The whole entry. One that is not compressed is a slice of the mapped file.
    Bytes read(const std::string& name) const;
    /// At most `count` bytes from its start.
    Bytes readStart(const std::string& name, size_t count) const;
    /// The same, a block at a time.
    void stream(const std::string& name, size_t count, const std::function<void(std::string_view)>& take) const;

private:
    std::optional<std::string_view> locateStored(const std::string& name, size_t size) const;

    MappedFile file_;
    Checksums checksums_;
    std::shared_ptr<zip> archive_;
    zip_source* source_ = nullptr;  // owned by the archive
};

}  // namespace genscope
