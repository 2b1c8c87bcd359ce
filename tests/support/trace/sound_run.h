#pragma once

#include "core/base/json.h"

namespace genscope::test {

/// Fills in all that a tiny trace leaves out, as a correct program would have recorded it.
/// tests/core/check/tables/README.md lists the defaults.
Json withDefaults(const Json& text);

}  // namespace genscope::test
