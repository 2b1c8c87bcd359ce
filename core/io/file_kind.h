#pragma once

#include "core/base/error.h"
#include "core/io/zip_archive.h"

namespace genscope {

enum class FileKind { Model, Embeddings, Trace };

/// What the user means by dropping this path. It need not be sound: opening it says what is wrong.
FileKind kindOfFile(const Path& path);

bool isZipFile(const Path& path);

/// By its name, or by its first bytes, since some programs keep their files under a digest.
bool isGguf(const Path& path);

/// What a report's zip calls its trace.
inline constexpr const char* kTraceInReport = "trace.gstrace";

/// That entry, also if the report was unpacked and zipped again inside a folder.
std::optional<std::string> traceEntryOf(const ZipArchive& archive);

}  // namespace genscope
