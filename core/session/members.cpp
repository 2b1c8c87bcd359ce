#include "core/session/members.h"

#include <algorithm>
#include <regex>

#include <fmt/format.h>

#include "core/base/strings.h"

namespace genscope {
namespace {

/// Empty for a trace that stands alone. The first recorder marked only ranks, and by their group.
const std::string& runOf(const TraceReader& trace) {
    return trace.session().runId.empty() ? trace.session().group : trace.session().runId;
}

std::pair<int64_t, int64_t> seatOf(const std::shared_ptr<TraceReader>& trace) {
    return {trace->session().rank.value_or(-1), trace->session().part.value_or(1)};
}

/// The files beside it that are named NAME[.rankR][.N].gstrace, as it is. Some may be left from an earlier run.
std::vector<Path> namesakesOf(const TraceReader& trace) {
    static const std::regex kSuffixes(kMemberSuffix);
    const Path& own = trace.path();
    Path name = own.stem();
    if (name.extension() == fmt::format(".{}", trace.session().part.value_or(-1))) name = name.stem();
    if (name.extension() == fmt::format(".rank{}", trace.session().rank.value_or(-1))) name = name.stem();
    const std::string start = name;
    const std::string end = own.extension();
    std::vector<Path> files;
    std::error_code ignored;
    for (const auto& entry : std::filesystem::directory_iterator(absolute(own).parent_path(), ignored)) {
        const std::string other = entry.path().filename();
        if (other.size() < start.size() + end.size() || !other.starts_with(start) || !other.ends_with(end)) continue;
        if (std::regex_match(other.substr(start.size(), other.size() - start.size() - end.size()), kSuffixes))
            files.push_back(own.parent_path() / other);
    }
    std::ranges::sort(files);
    return files;
}

}  // namespace

Members::Members(Ranks given) : first_(given.front()) {
    for (const auto& trace : given) {
        if (given.size() > 1 && (runOf(*trace).empty() || runOf(*trace) != runOf(*first_)))
            throw InputError(trace->path(), "the traces are not the ranks of one run; check them one by one");
        add(trace);
    }
    findOthers();
}

void Members::add(const std::shared_ptr<TraceReader>& trace) {
    const auto place = std::ranges::lower_bound(all_, seatOf(trace), {}, seatOf);
    if (place == all_.end() || seatOf(*place) != seatOf(trace)) all_.insert(place, trace);
}

void Members::refresh() {
    for (const auto& trace : all_) trace->refresh();
    findOthers();
}

void Members::findOthers() {
    unreadable_.clear();
    for (const Path& file : runOf(*first_).empty() ? std::vector<Path>() : namesakesOf(*first_)) {
        std::error_code ignored;
        const auto written = std::filesystem::last_write_time(file, ignored);
        const auto isOpen = [&](const auto& each) { return each->path().filename() == file.filename(); };
        if (std::ranges::any_of(all_, isOpen) || (ofOtherRuns_.contains(file) && ofOtherRuns_[file] == written))
            continue;
        // A stranger's file. If it has taken the place of a trace, the count of traces shows that.
        if (!first_->session().runId.empty() && !isTraceFile(file) && !is_empty(file, ignored)) continue;
        try {
            const auto other = std::make_shared<TraceReader>(file);
            if (runOf(*other) == runOf(*first_)) add(other);
            if (runOf(*other) != runOf(*first_)) ofOtherRuns_[file] = written;
        } catch (const InputError& error) {
            // One that is damaged, or is being written on another machine, must not pass for one that is clean.
            unreadable_.push_back(fmt::format("{} was not checked: {}", file.filename().string(), error.cause()));
        }
    }
}

Ranks Members::groupOf(const TraceReader& trace) const {
    Ranks group;
    for (const auto& each : all_) {
        const SessionInfo& session = each->session();
        const bool isTaken = !group.empty() && group.back()->session().rank == session.rank;
        if (!session.rank || !trace.session().rank || session.group != trace.session().group) continue;
        // Replicas can be alike in their group. Then those with the same number are taken to belong together.
        if (!isTaken) group.push_back(each);
        if (isTaken && session.part == trace.session().part) group.back() = each;
    }
    return group;
}

std::vector<std::string> Members::missing() const {
    constexpr size_t kMostNamed = 8;
    std::vector<std::string> reasons = unreadable_;
    int64_t ranks = 0;
    int64_t due = 0;
    std::map<int64_t, int64_t> partsOf;  // by rank
    for (const auto& trace : runOf(*first_).empty() ? Ranks() : all_) {
        ranks = std::max(ranks, trace->session().ranks.value_or(0));
        due = std::max(due, trace->ending().traces.value_or(0));
        partsOf[seatOf(trace).first] = std::clamp<int64_t>(seatOf(trace).second, 1, INT32_MAX);
    }
    for (int64_t rank = 0; rank < ranks && reasons.size() < kMostNamed; ++rank) {
        if (!partsOf.contains(rank)) reasons.push_back(describeMissingRank(rank));
    }
    int64_t numbered = 0;
    for (const auto& entry : partsOf) numbered += entry.second;
    due = std::max(due, numbered);
    if (reasons.empty() && due > std::ssize(all_)) {
        reasons.push_back(
            fmt::format("the run's processes wrote {}, and only {} of them are here; keep them in one folder, under "
                        "their original names",
                        countOf(due, "trace"), all_.size()));
    }
    return reasons;
}

void Members::disconnect() const {
    for (const auto& trace : all_) trace->disconnect();
}

}  // namespace genscope
