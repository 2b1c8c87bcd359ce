#pragma once

#include <set>

#include "core/base/progress.h"
#include "core/trace/reader.h"

namespace genscope {

/// The requests that a report needs. All others are other people's business.
struct Involved {
    std::optional<int64_t> asked;
    std::set<int64_t> requests;  // that one, those that filled its cache or drafted for it, and those that it misread
    std::set<int64_t> misread;
    int64_t others = 0;
    std::optional<int64_t> failure;  // the step of an exception outside any request, if the report is about that
};

/// For the request that was `asked` for, or else that of the first finding, or else the only one.
Involved involvedIn(const TraceReader& trace, const Verdict& verdict, std::optional<int64_t> asked,
                    const Progress& progress = {});

}  // namespace genscope
