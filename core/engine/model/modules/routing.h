#pragma once

#include "core/engine/device/workspace.h"
#include "core/engine/model/architecture.h"

namespace genscope {

/// The positions that one expert works on, and how much each takes of it.
struct Assignment {
    std::span<const int64_t> positions;
    std::span<const float> weights;
};

/// Which experts each position goes to. It lives on the host, in the workspace's open scope.
class Routing {
public:
    /// `logits` are the router's, [positions × experts]. `bias` counts only for choosing.
    Routing(std::span<const float> logits, std::span<const float> bias, const MoeSpec& spec, Workspace& workspace);

    /// Valid until the next call.
    Assignment of(int64_t expert) const;

private:
    int64_t perPosition_;
    std::span<int64_t> experts_;  // [positions, perPosition]
    std::span<float> weights_;    // likewise
    std::span<int64_t> assignedPositions_;
    std::span<float> assignedWeights_;
};

}  // namespace genscope
