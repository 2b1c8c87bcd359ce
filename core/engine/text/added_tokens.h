#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/shape.h"

namespace genscope::text {

struct AddedToken {
    int64_t id = 0;
    std::string content;
    bool wholeWordOnly = false;
    bool takesSpaceBefore = false;
    bool takesSpaceAfter = false;
    bool staysText = false;  // it is passed over where it is found
};

/// Tokens that are cut out of a text whole, before it is split into words.
class AddedTokens {
public:
    /// A stretch of the text: one added token, or what lies between two.
    struct Part {
        Range bytes;
        std::optional<int64_t> id;
    };

    void add(AddedToken token);

    /// The leftmost match wins, and of those the longest.
    std::vector<Part> split(std::string_view text) const;

private:
    const AddedToken* longestAt(std::string_view text) const;

    std::array<std::vector<AddedToken>, 256> byFirstByte_;
};

}  // namespace genscope::text
