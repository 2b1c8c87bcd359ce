#pragma once

#include <array>
#include <list>
#include <memory>

#include "core/trace/step_record.h"

namespace genscope {

/// One position of a row, as it was fed.
struct Entry {
    Origin origin = Origin::Unknown;
    bool followsChoice = false;  // it was fed where a chosen token was due
    int64_t id = kNoToken;
    Digest digest{};
    std::optional<int64_t> position;
    std::optional<int64_t> segment;
    int64_t segmentRow = 0;
    int64_t serial = -1;  // counts everything fed in the trace

    bool isPadding() const { return origin == Origin::Padding; }
    bool isContent() const { return origin != Origin::Padding && origin != Origin::Filler; }
    /// The same token, or the same embedding row.
    bool sameAs(const Entry& other) const;
    /// "embedding row 3" or "a token": nothing that a redacted trace must hide.
    std::string describe() const;
};

/// What one row of a cache holds. Slots below `first` were filled where the trace did not see it.
struct HeldRow {
    int64_t first = 0;
    std::vector<Entry> entries;
    Runs padding;

    int64_t end() const { return first + std::ssize(entries); }
    bool knows(int64_t slot) const { return first <= slot && slot < end(); }
    const Entry& at(int64_t slot) const { return entries[slot - first]; }
    /// The nearest earlier slot that is not padding. It may be an unknown one.
    std::optional<int64_t> realBefore(int64_t slot) const;
    void push(const Entry& entry);
    void crop(int64_t length);
};

/// Follows what each cache holds, from the steps alone. It grows with the context, and not with the steps.
class Ledger {
public:
    /// Until `end`, the accessors describe this step. Segments count only if they are the whole sequence.
    void begin(std::shared_ptr<const StepRecord> step, std::span<const Segment> sequenceSegments);
    void end();

    /// The cache's past, and then what the step feeds.
    const std::vector<HeldRow>& rows() const { return current_->rows; }
    /// The last step that finished on this cache, if the cache is as that step left it or was only cropped.
    const StepRecord* previous() const { return current_->last.get(); }
    /// The last steps of this model that finished, on any cache. `age` is 0 or 1.
    const StepRecord* recent(size_t age) const;

    bool knowsSequence() const { return !sequence_.empty(); }
    /// All that the loop was given or chose for a row, and how much of that the cache had taken before this step.
    std::span<const Entry> sequence(int64_t row) const;
    int64_t taken(int64_t row) const { return row < std::ssize(current_->taken) ? current_->taken[row] : 0; }

private:
    struct Account {
        std::pair<int64_t, std::optional<int64_t>> modelAndCache;
        std::vector<HeldRow> rows;
        std::vector<int64_t> taken;
        std::shared_ptr<const StepRecord> last;
    };

    void openAccount();
    void alignRows();
    void extendSequence(const Segment& segment);

    std::list<Account> accounts_;  // the latest first
    Account* current_ = nullptr;
    std::shared_ptr<const StepRecord> step_;
    std::map<int64_t, std::array<std::shared_ptr<const StepRecord>, 2>> recent_;
    std::vector<std::vector<Entry>> sequence_;
    int64_t segmentCount_ = 0;
    int64_t serial_ = 0;
};

}  // namespace genscope
