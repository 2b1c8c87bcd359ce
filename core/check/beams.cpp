#include "core/check/beams.h"

#include <algorithm>
#include <cmath>

namespace genscope {
namespace {

constexpr size_t kStraysToTell = 3;
constexpr double kTie = 1e-3;  // of two scores, whose order the loop's own rounding may then decide

struct Candidate {
    double score;
    int64_t beam;
    int64_t token;
};

}  // namespace

/// False if the step does not feed the best continuations of all beams, best first.
bool BeamTracker::follow(const StepRecord& step, const Ledger& ledger) {
    const StepRecord* last = ledger.recent(0);
    const auto goesOnByOne = [&](const FedSequence& each) {
        return each.asked == nullptr && each.fed == 1 && each.goesOn() && each.lastStep == last && !each.guessed;
    };
    if (step.rows < 2 || step.draws || std::ssize(ledger.sequences()) != step.rows ||
        !std::ranges::all_of(ledger.sequences(), goesOnByOne) || last->rowRecords.size() != beams_.size())
        return false;
    std::vector<Candidate> candidates;
    for (int64_t beam = 0; beam < std::ssize(beams_); ++beam) {
        const TopK& top = last->rowRecords[beam].top;
        for (size_t rank = 0; rank < top.ids.size(); ++rank) {
            if (const double score = beams_[beam].score + std::log(top.probabilities[rank]); std::isfinite(score))
                candidates.push_back({score, beam, top.ids[rank]});
        }
    }
    if (std::ssize(candidates) < step.rows) return false;
    std::ranges::stable_sort(candidates, std::greater(), &Candidate::score);
    std::vector<Beam> next;
    for (const FedSequence& sequence : ledger.sequences()) {
        const Candidate& due = candidates[next.size()];
        const int64_t cache = sequence.before->row;
        if (sequence.at(0).id != due.token) return false;
        const bool isTied = std::ranges::any_of(candidates, [&](const Candidate& other) {
            return other.beam == cache && other.token == due.token && due.score - other.score < kTie;
        });
        // Rows that each take their own likeliest token can look like a search by chance.
        const auto& own = last->rowRecords[cache].top.ids;
        if (!isTied && beams_[cache].cached != beams_[due.beam].cached && !own.empty() && own[0] != due.token &&
            strays_.size() < kStraysToTell)
            strays_.push_back({step.step, sequence.row, due.token, due.beam, cache});
        next.push_back({due.score, beams_[cache].cached});
        next.back().cached.push_back(due.token);
    }
    beams_ = std::move(next);
    return true;
}

void BeamTracker::add(const StepRecord& step, const Ledger& ledger) {
    if (!beams_.empty() && !step.pool && follow(step, ledger)) return;
    beams_.clear();
    strays_.clear();
    // A search starts from one prompt. If that is in every row, only the first counts.
    const auto& rows = step.rowRecords;
    const auto isLikeFirst = [&](const RowRecord& row) { return row.top.ids == rows[0].top.ids; };
    if (step.pool || rows.empty() || !std::ranges::all_of(rows, isLikeFirst)) return;
    beams_.assign(rows.size(), {-HUGE_VAL});
    beams_[0].score = 0;
}

std::optional<BeamTracker::Stray> BeamTracker::stray() const {
    return strays_.size() < kStraysToTell ? std::nullopt : std::optional(strays_.front());
}

}  // namespace genscope
