#pragma once

#include "core/check/ranks.h"

namespace genscope {

/// The traces of one run: one for each rank, replica or child process that called a model.
class Members {
public:
    /// The others are looked for beside these. Throws `InputError` unless all are of one run.
    explicit Members(Ranks given);

    /// Takes in new steps, and traces that have appeared.
    void refresh();

    /// The one that was given first.
    const std::shared_ptr<TraceReader>& first() const { return first_; }
    /// In order of rank.
    const Ranks& all() const { return all_; }
    /// Those that work together with this one, itself included.
    Ranks groupOf(const TraceReader& trace) const;
    /// Why the run has more traces than these, if it has.
    std::vector<std::string> missing() const;

    /// Lets go of the files, as `TraceReader::disconnect` does.
    void disconnect() const;

private:
    void add(const std::shared_ptr<TraceReader>& trace);
    void findOthers();

    std::shared_ptr<TraceReader> first_;
    Ranks all_;
    std::map<Path, std::filesystem::file_time_type> ofOtherRuns_;
    std::vector<std::string> unreadable_;
};

}  // namespace genscope
