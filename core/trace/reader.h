#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/base/progress.h"
#include "core/trace/database.h"
#include "core/trace/outlines.h"
#include "core/trace/records.h"

namespace genscope {

inline constexpr Range kAllSteps{0, int64_t{1} << 62};

struct PlacedSegment {
    int64_t step = 0;  // it was appended just before this one
    Segment segment;
};

/// All that it takes to read one step's record, so that a large one can be read on another thread.
struct StepAddress {
    Path path;
    int64_t version = 0;
    SessionInfo session;
    ModelInfo model;
    StepOutline outline;
    std::optional<StepOutline> before;
    std::optional<int64_t> request;
};

/// One branch of a .gstrace, opened read-only and on its guard. Outlines are held, and full records loaded on demand.
/// Anything wrong with the file throws `InputError`.
class TraceReader {
public:
    /// Whoever goes to and fro among more steps than this reads each again.
    static constexpr int64_t kRecordsKept = 256;

    explicit TraceReader(const Path& path, int64_t branch = 0);
    /// One request of an inference server, as though it had run alone. Its steps keep their numbers.
    TraceReader(const Path& path, int64_t branch, std::optional<int64_t> request, const Progress& progress = {});

    /// Takes in the steps that a writer has added since. Returns whether there were any.
    bool refresh(const Progress& progress = {});

    /// Lets go of the file until it is next read. A writer can only finish its file while no reader holds it.
    void disconnect() const { database_.reset(); }

    const Path& path() const { return path_; }
    int64_t branch() const { return branch_; }
    std::optional<int64_t> onlyRequest() const { return onlyRequest_; }
    const SessionInfo& session() const { return session_; }
    const ModelInfo& model(int64_t id = 0) const;
    const std::map<int64_t, ModelInfo>& models() const { return models_; }
    const std::vector<Branch>& branches() const { return branches_; }

    /// Whether the writer closed it in order, as of the last refresh. Format 1 shows only that it did not.
    std::optional<bool> isComplete() const;
    /// Whether it, or the trace that it was redacted or cut from, is known to be incomplete.
    bool mayLackSteps() const;
    int64_t formatVersion() const { return version_; }
    Ending ending() const { return ending_.value_or(Ending()); }
    /// For the trace of this program's own session, which is whole between any two steps while its writer runs.
    void takeAsComplete() { isOwn_ = true; }
    bool isOwn() const { return isOwn_; }

    const Outlines& steps() const { return steps_; }
    /// Throws `InputError` if it has none.
    void requireSteps() const;
    std::shared_ptr<const StepRecord> record(int64_t step) const;
    /// For whoever reads them all. A damaged step gives one that feeds nothing, with the cause as its remark.
    std::shared_ptr<const StepRecord> recordOrStandIn(int64_t step) const;
    /// The same for each of these steps in order, while `visit` returns true. It is quicker, and keeps none of many.
    void scan(Range steps, const std::function<bool(const std::shared_ptr<const StepRecord>&)>& visit) const;
    StepAddress addressOf(int64_t step) const;
    /// Nothing unless it was read lately, so this never waits for the disk.
    std::shared_ptr<const StepRecord> recordIfKept(int64_t step) const;
    /// Takes in one of its records that `readRecord` has read.
    std::shared_ptr<const StepRecord> keep(std::shared_ptr<const StepRecord> loaded) const;
    /// Those that were appended just before these steps.
    std::vector<PlacedSegment> segments(Range steps = kAllSteps) const;
    std::vector<Request> requests() const;
    /// Nothing in format 1, whose requests are all inferred from its steps.
    std::optional<Request> request(int64_t id) const;
    /// For the records that have a `kKind`.
    template <typename Attachment>
    std::vector<Attachment> attachments(Range steps = kAllSteps) const;
    /// The user's, by step. That of a bare bookmark is empty.
    std::map<int64_t, std::string> notes() const;

    /// The token's bytes; nothing if the model had no tokenizer.
    std::optional<std::string> piece(int64_t model, int64_t token) const;

    /// All that `piece` knows of one model.
    TokenPieces pieces(int64_t model) const;

    /// Writes the whole trace as one file, with its secrets masked, which `amend` may then change. An existing trace at
    /// `target` is replaced only once the copy is complete.
    void exportTo(const Path& target, const std::function<void(Database&)>& amend = {}) const;

private:
    /// The steps that one branch contributes to the one being read.
    struct Stretch {
        int64_t branch;
        Range steps;
    };

    const Database& database() const;
    void readHeader();
    void readBranches();
    void readModels();
    void readSteps(const Stretch& stretch);
    void readStepsOfRequest(const Progress& progress);
    StepOutline readOutline(const Query& row, int64_t branch);
    void addDamaged(int64_t branch, const std::string& cause);
    const StepOutline& stored(int64_t step) const { return (onlyRequest_ ? uncut_ : steps_)[step]; }
    void requireReadable(int64_t step) const;
    /// Format 1 has no table of requests, so they are made from its steps. Empty for any later format.
    const std::map<int64_t, Request>& inferredRequests() const;

    Path path_;
    int64_t branch_;
    std::optional<int64_t> onlyRequest_;
    bool requestHasEnded_ = false;
    bool isOwn_ = false;
    int64_t version_ = 0;
    std::optional<Ending> ending_;
    std::map<int64_t, std::string> damage_;  // why the outlines of these steps could not be read
    mutable std::unique_ptr<Database> database_;
    SessionInfo session_;
    std::map<int64_t, ModelInfo> models_;
    std::vector<Branch> branches_;
    std::vector<Stretch> lineage_;
    Outlines steps_;
    Outlines uncut_;  // of the same steps, if they are cut to one request
    mutable std::map<int64_t, std::shared_ptr<const StepRecord>> records_;
    mutable std::map<std::pair<int64_t, int64_t>, std::string> pieces_;
    mutable std::map<int64_t, Request> inferredRequests_;
    mutable int64_t stepsInferredFrom_ = 0;
};

/// Through a connection of its own.
std::shared_ptr<const StepRecord> readRecord(const StepAddress& address);

}  // namespace genscope
