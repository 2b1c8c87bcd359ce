#pragma once

#include <cstdint>
#include <fstream>

#include "core/base/scratch.h"

namespace genscope::test {

/// Hands the bytes to `read` as a file. A refusal is a right answer; any other exception is a finding.
template <typename Read>
int readAsFile(const std::uint8_t* data, size_t size, Read read) {
    static const ScratchFolder kFolder;
    const Path file = kFolder.path() / "input";
    std::filesystem::remove(file);
    std::ofstream(file, std::ios::binary)
        .write(reinterpret_cast<const char*>(data), static_cast<std::streamsize>(size));
    try {
        read(file);
    } catch (const InputError&) {
        return 0;
    }
    return 0;
}

}  // namespace genscope::test
