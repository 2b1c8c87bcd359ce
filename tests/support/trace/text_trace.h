#pragma once

#include "core/base/json.h"

namespace genscope::test {

/// Writes a .gstrace from JSON under the format's stored names, as tests/core/check/tables/README.md describes it.
/// It goes through no record's members, so it can say all that a file can. Throws for a name that the reader ignores.
void writeTextTrace(const Json& text, const Path& path);

/// Removes a field, and gives its value.
Json take(Json& object, const std::string& name, const Json& otherwise);
/// Throws if a field is left that nobody took.
void requireAllTaken(const Json& object);

}  // namespace genscope::test
