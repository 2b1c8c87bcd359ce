#pragma once

#include "core/trace/session_info.h"

/// What a trace can hold beside its steps.
namespace genscope {

inline constexpr const char* kError = "error";
inline constexpr const char* kWarning = "warning";

/// The block or state slot of a serving engine that held another's work.
struct PoolPlace {
    bool isState = false;
    int64_t layer = 0;
    int64_t number = 0;
    std::optional<int64_t> writer;  // a request
    int64_t writtenAt = 0;

    bool operator==(const PoolPlace&) const = default;
};

/// Where a view should draw the expected beside the actual. Marks can name tokens, so redaction drops them.
struct Mark {
    int64_t step = 0;
    int64_t row = 0;
    std::optional<int64_t> slot;  // for a mask, the query's
    std::string mask;             // the kind that `slots` are keys of
    Runs slots;                   // those that should have been written, or seen
    std::string expected;
    std::string seen;
    std::optional<PoolPlace> place;

    bool operator==(const Mark&) const = default;
};

struct Finding {
    std::string rule;
    std::string severity;
    int64_t step = 0;
    int64_t lastStep = 0;
    std::optional<int64_t> layer;
    int64_t row = 0;
    std::string message;
    std::string follows;  // the rule of the earlier finding that explains this one
    std::string source;
    std::vector<Mark> marks;
    std::optional<int64_t> request;
    std::optional<int64_t> rank;
    std::string proof;  // the experiment that confirmed its cause

    // These are never stored.
    int64_t branch = 0;
    std::string trace;             // its file's name, if the run has several
    std::optional<int64_t> cache;  // of its step, unless that is an engine's pool
    bool quotesInput = false;      // its message holds a token
    bool isSuspicion = false;      // a reference settles it, either way

    bool isError() const { return severity == kError; }
    bool covers(int64_t number) const { return step <= number && number <= lastStep; }
    bool operator==(const Finding&) const = default;
};

/// How much of a run was held to a reference, and how tightly.
struct Coverage {
    int64_t steps = 0;  // that fed something, and did not fail
    int64_t judged = 0;
    float tolerance = 0;  // the widest that was used

    bool operator==(const Coverage&) const = default;
};

/// Stored only in a trace that has lost the evidence.
struct Verdict {
    static constexpr const char* kKind = "findings";

    std::vector<Finding> findings;                 // earliest step first, and its root cause first
    std::map<std::string, std::string> unchecked;  // why each of these rules could not judge
    std::vector<std::string> remarks;              // what the writer could not see, and the reader could not read
    std::optional<bool> complete;                  // whether all of the run was seen, if that is known
    std::vector<std::string> lost;                 // why it was not
    std::optional<Coverage> reference;             // if one was run

    /// Makes it incomplete, for this reason.
    void lose(const std::string& why);
    bool operator==(const Verdict&) const = default;
};

/// How far rounding alone moves each layer's output, and the logits, in a pass that answers for this step.
struct Rounding {
    static constexpr const char* kKind = "rounding";

    int64_t step = 0;
    std::vector<float> layers;
    std::optional<float> logits;

    bool operator==(const Rounding&) const = default;
};

/// How far one row of a step is from a cache-free forward pass. Distances are relative; see docs/trace-format.md.
struct ReferenceGap {
    static constexpr const char* kKind = "reference";

    int64_t step = 0;
    int64_t row = 0;
    std::vector<int64_t> index;  // for each layer, the fed position that is furthest off
    std::vector<float> layers;
    std::optional<float> logits;
    std::string problem;     // why there are no figures
    bool outOfTime = false;  // that is only that a reference which nobody asked for had used up its time

    // These come from a ReferenceOutput, and are not stored.
    std::vector<int64_t> windows;  // by layer
    std::vector<int64_t> places;   // by layer, where `index` lies in the sequence, padding aside
    bool withoutHooks = false;
    bool madeMask = false;
    bool unseenPast = false;
    std::optional<Rounding> rounding;
    std::optional<int64_t> request;

    bool operator==(const ReferenceGap&) const = default;
};

/// What a cache-free pass of a recorded model gave at the first positions that a step fed to one sequence.
struct ReferenceOutput {
    static constexpr const char* kKind = "reference_output";

    int64_t step = 0;
    int64_t row = 0;
    Runs indices;  // in the row
    std::vector<int64_t> layers;
    FloatArray projection;  // [layers, indices, kProjections]
    FloatArray norm;        // [layers, indices]
    int64_t past = 0;       // the positions before them in the pass
    std::vector<int64_t>
        windows;  // for each of the layers, the keys that the pass's last query saw: 0 for all, -1 if not known
    std::vector<float> logits;  // of the sequence's top tokens
    bool withoutHooks = false;  // the model has hooks of the program's own, which the pass did not fire
    bool madeMask = false;      // the model takes its mask from its caller, and the pass gave it a plain causal one
    bool unseenPast = false;    // only the request says what the cache holds

    bool operator==(const ReferenceOutput&) const = default;
};

/// The last position of a reference pass that was given a suspected fault.
struct Trial {
    std::string kind;  // "plain", "positions", "keys", "chunks", "no_state", "no_window" or "as_fed"
    std::vector<int64_t> numbers;
    std::vector<int64_t> layers;
    std::vector<float> projection;  // [layers, kProjections]
    std::vector<float> norm;
    std::vector<float> logits;

    bool operator==(const Trial&) const = default;
};

/// One position of a step that looked wrong, beside passes of exactly its length.
struct Diagnosis {
    static constexpr const char* kKind = "diagnosis";

    int64_t step = 0;
    int64_t row = 0;
    int64_t index = 0;
    int64_t layer = 0;
    std::vector<Trial> trials;
    std::vector<std::string> parts;  // of the layer, in the order in which they are computed
    std::vector<float> ours;         // [parts, kProjections + 1]
    std::vector<float> theirs;
    std::vector<float> keys;  // for each position, how far its key was from the reference's when it was written
    std::vector<float> values;

    bool operator==(const Diagnosis&) const = default;
};

/// A full tensor, recomputed for one step.
struct PinnedTensor {
    static constexpr const char* kKind = "tensor";

    std::string name;  // "state", "convolution", "attention" or "lens"
    int64_t row = 0;
    int64_t layer = 0;
    int64_t head = 0;
    std::vector<int64_t> origin{0, 0};  // what the first line and column stand for
    FloatArray values;                  // two axes
    std::vector<int64_t> tokens;        // for the lens, the token behind each value

    bool operator==(const PinnedTensor&) const = default;
};

}  // namespace genscope
