#pragma once

#include "core/session/verdict.h"
#include "core/target/gguf.h"

namespace genscope {

/// Holds a run of llama.cpp to a checkpoint: first its GGUF file, and then each step, which the checkpoint's code
/// computes again with that file's own weights.
class GgufReference {
public:
    struct Source {
        std::string model;  // a checkpoint, or a GGUF file
        Path file;          // the one that ran, if it is not where the trace says
        std::string python;
        bool trustsCode = false;
    };

    /// Compares the files. Throws `InputError` if the one that ran is gone or has changed.
    GgufReference(const RunJudge& run, Source source, Progress progress = {});

    std::vector<ReferenceGap> measure(const TraceReader& trace);
    /// Adds what the files showed, and the node at which a mismatch begins.
    void complete(const RunJudge& run, Verdict& verdict) const;

private:
    void explain(const TraceReader& trace, Finding& mismatch) const;

    Source source_;
    Progress progress_;
    std::string digest_;  // of the file
    Path folder_;         // the checkpoint with the file's weights
    Conversion conversion_;
    std::string obstacle_;                            // to making that
    std::map<Path, std::vector<ReferenceGap>> gaps_;  // by trace
};

}  // namespace genscope
