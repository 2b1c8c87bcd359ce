#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/shape.h"

namespace genscope {

/// A pickle as inert data. A call is noted and never made, so no file can run anything.
struct Pickle {
    /// An index into `nodes`. Pickles may share and nest without limit, so nodes do not own one another.
    using Ref = size_t;

    struct Node {
        enum class Kind : std::uint8_t { Other, Integer, String, Sequence, Dict, Global, Call, PersistentId };

        Kind kind = Kind::Other;
        int64_t integer = 0;
        std::string text;                          // a string, or a global's "module.name"
        std::vector<Ref> items;                    // a sequence's; a persistent id's one value
        std::vector<std::pair<Ref, Ref>> entries;  // a dict's, or those set on a call's result
        Ref callee = 0;
        Ref arguments = 0;
        Ref state = 0;
    };

    /// Node 0 stands for None and for whatever is not worth keeping.
    std::deque<Node> nodes;
    Ref root = 0;
    size_t length = 0;  // in bytes; more may follow it

    const Node& operator[](Ref ref) const { return nodes[ref]; }
};

/// Protocols 2 to 5. Throws `std::runtime_error` on a malformed one.
Pickle parsePickle(std::string_view bytes);

}  // namespace genscope
