#pragma once

#include "core/trace/reader.h"

namespace genscope {

/// Text as an inline code span that nothing in it can break out of. Safe in a table's cell too.
std::string codeSpan(std::string_view text, bool inTable = false);

/// Text as prose, with everything that Markdown or GitHub would act on escaped.
std::string plainMarkdown(std::string_view text);

/// A word for a POSIX shell.
std::string shellWord(std::string_view text);

/// A bug report, ready to paste into a GitHub issue. `traceName` is what the attached trace is called.
std::string markdownReport(const TraceReader& trace, const Verdict& verdict, const std::string& traceName);

}  // namespace genscope
