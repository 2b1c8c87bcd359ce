#pragma once

#include "core/compare/explanation.h"

namespace genscope {

inline constexpr const char* kOnPurpose = "Later findings may be caused by this change, and not by your program.";
inline constexpr const char* kLeftOut =
    "The prompt, tokens, embeddings, names, local paths and source lines are left out.";

/// A comparison as a report tells it, with its secrets masked.
struct ComparisonContents {
    explicit ComparisonContents(const std::shared_ptr<const Explanation>& told);

    std::string title;                                        // "part-mismatch", or that the two agree
    std::vector<std::string> sentences;                       // the cause first
    std::vector<std::pair<std::string, std::string>> quotes;  // both sides' names, lines, texts and next tokens
    std::vector<std::string> differences;
    std::string picture;  // in SVG; empty if there is none
};

inline constexpr const char* kHoldsComparison =
    "It holds a comparison, with both runs' names, one sequence of each, the lines at fault, and the settings that "
    "differ.";

/// What a report says, in any of its forms. No text here is markup.
struct Contents {
    struct Line {
        std::string label;
        std::string quoted;  // from the user, or to be typed
        std::string prose;
    };
    struct View {
        std::string name;  // as in the window
        std::string whyEmpty;
        std::vector<std::string> pictures;  // in SVG
    };

    /// What the views show. What is not given is the first finding's.
    struct Viewpoint {
        std::optional<int64_t> step, row, layer;
    };

    /// `own` is the verdict of the trace's branch, and `judged` that of all its branches. `traceName` is what the
    /// attached trace is called.
    Contents(const TraceReader& from, const Verdict& own, const Verdict& judged, std::vector<std::string> held,
             const std::string& traceName, const Viewpoint& viewpoint = {});

    /// At most so many of the findings, in order. Errors are the last to be left out.
    std::vector<const Finding*> listed(size_t most) const;

    /// What a title ends with.
    const char* caveat() const { return verdict.complete == false ? ", in an incomplete trace" : ""; }

    const TraceReader& trace;
    const Verdict& verdict;
    const Finding* first;     // the first error, or else the first warning
    int64_t step;             // that the views show
    std::string description;  // the user's
    std::vector<Line> notes;
    std::vector<Line> setUp;
    std::vector<Line> tampering;  // the faults and edits that were on
    std::vector<Line> exchange;   // what went in and what came out
    std::vector<View> views;
    std::string commands;  // that reproduce it, and leave the attached trace alone
    std::string scriptHeading;
    std::string script;
    std::vector<std::string> holds;
    std::optional<ComparisonContents> comparison;
};

/// The numbers of a script's lines, from its first that is not blank.
Range linesHeld(std::string_view script);

}  // namespace genscope
