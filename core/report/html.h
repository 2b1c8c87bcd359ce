#pragma once

#include "core/report/contents.h"

namespace genscope {

/// One page, with no script and nothing to fetch. Its <article> styles only itself, so a notebook can show that alone.
std::string htmlReport(const Contents& contents);
std::string htmlReport(const ComparisonContents& comparison);

}  // namespace genscope
