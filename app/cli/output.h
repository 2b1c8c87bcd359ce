#pragma once

#include <nlohmann/json.hpp>

#include "core/base/json.h"
#include "core/trace/describe.h"

namespace genscope::cli {

template <typename T>
Json orNull(const std::optional<T>& value) {
    return value ? Json(*value) : Json();
}

/// To standard output, with control characters spelled out.
void printLine(std::string_view text);
void printJson(const Json& object);
/// The first row is the heading.
void printTable(const std::vector<std::vector<std::string>>& rows);

using Rows = std::vector<std::vector<int64_t>>;

Json rowsAsJson(const Rows& rows, const PieceOf& pieceOf);
/// As text, or as ids where there is no tokenizer.
void printRows(const Rows& rows, const PieceOf& pieceOf);

int exitStatusOf(const Verdict& verdict, std::span<const std::string> allowed = {});
Json placeAsJson(const SourcePlace& place);
Json findingAsJson(const Finding& finding);
/// An object with "verdict", "findings" and "unchecked".
Json verdictAsJson(const Verdict& verdict, std::span<const std::string> allowed = {});
void printFindings(const Verdict& verdict);
/// The findings or that there are none, and then what was not judged.
void printJudgement(const Verdict& verdict, int64_t steps);

}  // namespace genscope::cli
