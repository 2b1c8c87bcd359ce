#pragma once

#include <array>
#include <list>
#include <memory>

#include "core/sequences/pool.h"

namespace genscope {

/// One position of a sequence, as it was fed.
struct Entry {
    Origin origin = Origin::Unknown;
    bool followsChoice = false;  // it was fed where a chosen token was due
    int64_t id = kNoToken;
    Digest digest{};
    std::optional<int64_t> position;  // the one that was applied
    std::optional<int64_t> segment;
    int64_t segmentRow = 0;
    int64_t serial = -1;           // counts everything fed in the trace
    int64_t likeliest = kNoToken;  // the token that the model expected next, if that was recorded
    Digest state{};                // of all the recurrent layers together, if a step ended here
    int64_t step = 0;
    std::optional<int64_t> request;
    int64_t standsFor = kNoToken;  // the token that the model was given, if it fed this row in its place
    Digest media{};                // of the image or audio that came with it
    Digest encoding{};             // of the frequencies that turned its key

    bool isPadding() const { return origin == Origin::Padding; }
    bool isRow() const { return origin == Origin::Embedding && id == kNoToken; }
    bool isContent() const { return origin != Origin::Padding && origin != Origin::Filler; }
    /// The same token, or the same embedding row.
    bool sameAs(const Entry& other) const;
    /// "embedding row 3" or "a token": nothing that a redacted trace must hide.
    std::string describe() const;
};

/// What has been fed to one sequence. Slots below `first` were filled where the trace did not see it.
struct History {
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

/// A sequence of the current step, with what led up to it.
struct FedSequence : SequenceRecord {
    int64_t index = 0;                       // among the step's sequences
    const History* held = nullptr;           // its past, and then what the step feeds
    const StepRecord* lastStep = nullptr;    // the latest that fed what it goes on from, which may since be cut back
    const SequenceRecord* before = nullptr;  // within `lastStep`
    const Request* asked = nullptr;          // unless it was only inferred
    std::optional<Entry> dropped;            // the last position of `before`, if it was cut back

    const Entry& at(int64_t offset) const { return held->at(past + offset); }
    std::span<const Entry> fedEntries() const { return std::span(held->entries).last(fed); }
    /// Whether it starts just where `before` ended.
    bool goesOn() const { return before != nullptr && endOf(*before) == past; }
};

/// A prompt as the positions that it asks for.
std::vector<Entry> entriesOf(const Prompt& prompt);

/// The first image, video or audio among them that is not all zeros, as a stand-in for none is.
const RequestAttachment* findMedia(std::span<const RequestAttachment> attachments);

/// The sum of a row's states over all layers, before or after a step.
Digest totalState(const StepRecord& step, int64_t row, std::vector<Digest> StateRecord::* moment);

/// Follows every sequence from the steps alone, whatever kind of cache holds it. Those that have not been fed for
/// longest are forgotten once there are too many.
class Ledger {
public:
    /// Until `end`, the accessors describe this step. Segments count only if they are all of the input.
    void begin(std::shared_ptr<const StepRecord> step, std::span<const Segment> inputSegments);
    void end();

    /// Before the first step that serves it.
    void addRequest(Request request) { requests_[request.id] = std::move(request); }
    const Request* findRequest(int64_t id) const;

    const std::vector<FedSequence>& sequences() const { return sequences_; }
    const Pool& pool() const { return pool_; }
    /// The last steps of this model that finished, on any sequence. `age` is 0 or 1.
    const StepRecord* recent(size_t age) const;

    bool knowsInput() const { return !input_.empty(); }
    /// All that the loop was given or chose for a row, and how much of that the cache had taken before this step.
    std::span<const Entry> input(int64_t row) const;
    int64_t taken(const FedSequence& sequence) const { return current_[sequence.index]->taken; }

private:
    using Key = std::pair<int64_t, int64_t>;  // model and sequence

    struct SequenceEntry {
        Key key;
        History held;
        int64_t taken = 0;
        std::shared_ptr<const StepRecord> lastStep;
        size_t lastIndex = 0;
        int64_t weight = 0;
    };

    SequenceEntry sourceOf(const SequenceRecord& sequence, bool mayTake);
    void open(const SequenceRecord& sequence, SequenceEntry account);
    void close(const FedSequence& sequence, SequenceEntry& account);
    void keep(SequenceEntry account);
    void forget(Key key);
    void extendInput(const Segment& segment);

    std::list<SequenceEntry> accounts_;  // the latest first
    std::map<Key, std::list<SequenceEntry>::iterator> byKey_;
    int64_t weight_ = 0;
    std::shared_ptr<const StepRecord> step_;
    std::vector<std::unique_ptr<SequenceEntry>> current_;
    std::vector<FedSequence> sequences_;
    std::map<int64_t, std::array<std::shared_ptr<const StepRecord>, 2>> recent_;
    std::map<int64_t, Request> requests_;
    std::map<int64_t, Digest> encodings_;  // by model
    std::vector<std::vector<Entry>> input_;
    bool hasLostInput_ = false;
    Pool pool_;
    int64_t segmentCount_ = 0;
    int64_t serial_ = 0;
};

}  // namespace genscope
