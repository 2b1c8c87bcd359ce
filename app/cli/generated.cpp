#include "app/cli/generated.h"

#include <cmath>

#include <fmt/format.h>

#include "app/cli/run.h"
#include "core/base/log.h"
#include "core/io/npy.h"

namespace genscope::cli {

void Generated::add(const StepOutline& step, std::span<const float> logits) {
    lastStep_ = step.step;
    ids_.resize(step.rows);
    logits_.resize(step.rows);
    for (int64_t row = 0; row < step.rows; ++row) {
        if (step.chosen[row] == kNoToken) continue;
        if (keepsLogits()) {
            const auto own = logits.subspan(row * vocabulary_, vocabulary_);
            logits_[row].insert(logits_[row].end(), own.begin(), own.end());
        }
        ids_[row].push_back(step.chosen[row]);
    }
}

void Generated::takeSteps(const std::function<bool()>& step) {
    stopOnInterrupt();
    try {
        for (bool goesOn = true; goesOn && !isInterrupted();) goesOn = step();
    } catch (const std::exception&) {
        if (!lastStep_) throw;
        failure_ = std::current_exception();
        log::warn(fmt::format("the run stops after step {}; the steps so far are kept", *lastStep_));
    }
}

bool Generated::hasEnded() const {
    return !failure_ && !isInterrupted();
}

/// [rows, new tokens, vocabulary], with NaN after a row's end. One row is not copied, as memory may have run out.
FloatArray Generated::takeLogits() {
    int64_t longest = 0;
    for (const auto& row : ids_) longest = std::max(longest, std::ssize(row));
    FloatArray array{{std::ssize(ids_), longest, vocabulary_}};
    for (auto& row : logits_) {
        row.resize(longest * vocabulary_, NAN);
        if (array.values.empty()) std::swap(array.values, row);
        array.values.insert(array.values.end(), row.begin(), row.end());
        row = std::vector<float>();
    }
    return array;
}

int Generated::finish(Verdict verdict, const PieceOf& pieceOf, bool json) {
    if (failure_) markIncomplete(verdict, "the run could not continue");
    if (json) {
        Json object = verdictAsJson(verdict);
        object["rows"] = rowsAsJson(ids_, pieceOf);
        printJson(object);
    } else {
        printRows(ids_, pieceOf);
        printFindings(verdict);
        if (!failure_) std::ranges::for_each(describeLost(verdict), printLine);
        if (verdict.reference && verdict.reference->judged < verdict.reference->steps)
            log::warn(describeCoverage(verdict));
    }
    if (logitsFile_) writeNpy(*logitsFile_, takeLogits());
    if (failure_) std::rethrow_exception(failure_);
    if (!isInterrupted()) {
        tensors_.requireAllWritten();
        return exitStatusOf(verdict);
    }
    log::warn("interrupted; the steps so far are kept");
    return kInterrupted;
}

}  // namespace genscope::cli
