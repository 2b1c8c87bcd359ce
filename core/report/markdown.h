#pragma once

#include "core/report/contents.h"

namespace genscope {

/// Text as an inline code span that nothing in it can break out of. Safe in a table's cell too.
std::string codeSpan(std::string_view text, bool inTable = false);

/// Text as prose, with everything that Markdown or GitHub would act on escaped.
std::string plainMarkdown(std::string_view text);

/// For two checkpoints that were not run, so that there is no trace to report on.
std::string markdownReport(const ComparisonContents& comparison);

/// A bug report, ready to paste into a GitHub issue. `pictures` are the files beside it that show its step.
std::string markdownReport(const Contents& contents, std::span<const std::string> pictures = {});

}  // namespace genscope
