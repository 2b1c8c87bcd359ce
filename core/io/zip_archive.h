#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/base/mapped_file.h"
#include "core/io/stored_tensor.h"

struct zip;

namespace genscope {

/// A zip file, as `torch.save` and `np.savez` write. Copies share the open archive.
class ZipArchive {
public:
    static bool looksLikeOne(std::string_view bytes) { return bytes.starts_with("PK"); }

    explicit ZipArchive(const MappedFile& file);

    const Path& path() const { return file_.path(); }
    std::vector<std::string> names() const;
    bool has(const std::string& name) const;

    /// The whole entry, checked against its checksum.
    Bytes read(const std::string& name) const;
    /// At most `count` bytes from its start.
    Bytes readStart(const std::string& name, size_t count) const;

private:
    MappedFile file_;
    std::shared_ptr<zip> archive_;
};

}  // namespace genscope
