#pragma once

#include "core/sequences/ledger.h"

namespace genscope {

/// Recognises a hand-written beam search by repeating it on the model's logits, and sees whether each beam's cache goes
/// with it.
class BeamTracker {
public:
    /// A row that fed the continuation of one beam to the cache of another.
    struct Stray {
        int64_t step = 0;
        int64_t row = 0;
        int64_t token = kNoToken;
        int64_t beam = 0;   // the row whose text it continues
        int64_t cache = 0;  // the row whose cache it was fed to
    };

    /// While the ledger describes that step.
    void add(const StepRecord& step, const Ledger& ledger);

    /// The first, once there have been too many for chance.
    std::optional<Stray> stray() const;

private:
    struct Beam {
        double score = 0;
        std::vector<int64_t> cached;  // the new tokens that its row's cache holds
    };

    bool follow(const StepRecord& step, const Ledger& ledger);

    std::vector<Beam> beams_;  // by the rows of the last step. Empty unless a search may be under way
    std::vector<Stray> strays_;
};

}  // namespace genscope
