#include <array>

#include "kernels/cuda/grids.h"
#include "kernels/cuda/launch.h"

namespace genscope::kernels::cuda {
namespace {

template <int Lanes>
struct HostTeam {
    template <typename Value>
    using Own = std::array<Value, Lanes>;

    void each(auto work) const {
        for (int lane = 0; lane < Lanes; ++lane) work(lane);
    }

    /// In the order that a GPU takes: by halves within each warp, and then warp by warp.
    auto reduce(auto work, auto combine) const {
        Own<decltype(work(0))> shares{};
        each([&](int lane) { shares[lane] = work(lane); });
        for (int first = 0; first < Lanes; first += kWarpSize) {
            for (int apart = kWarpSize / 2; apart > 0; apart /= 2) {
                for (int lane = first; lane < first + apart; ++lane)
                    shares[lane] = combine(shares[lane], shares[lane + apart]);
            }
            if (first > 0) shares[0] = combine(shares[0], shares[first]);
        }
        return shares[0];
    }

    float ofLane(const Own<float>& own, int other) const { return own[other]; }
};

}  // namespace

void runOnHost(const Job& job) {
    withGrid(job, []<typename Grid>(const Grid& grid) {
        // Last team first, as a GPU promises no order.
        for (int64_t team = grid.teams() - 1; team >= 0; --team) grid.run(HostTeam<Grid::kLanes>(), team);
    });
}

}  // namespace genscope::kernels::cuda
