#pragma once

#include "core/ssh/remote_host.h"
#include "core/trace/reader.h"

namespace genscope {

/// The trace that the user means by this file: itself, or the one inside a report's zip. That is unpacked into a
/// private folder, which goes when the program ends.
Path traceFileOf(const Path& file);

/// For a file that cannot be looked into.
bool isNameOfTrace(const Path& file);

/// A host's trace or report, copied to a private folder that goes when the program ends. One of this machine stays
/// where it is.
ssh::RemoteHost::Followed fetchTrace(Host& host, const Path& file, const Progress& progress = {});

/// The trace that the user means by this file, opened. Without a `branch`, it is the one that a report is about, or
/// else the main one.
std::shared_ptr<TraceReader> openTrace(const Path& file, std::optional<int64_t> branch = {},
                                       std::optional<int64_t> request = {});

}  // namespace genscope
