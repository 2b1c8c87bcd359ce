#pragma once

#include "core/session/debug_session.h"
#include "core/trace/reader.h"

/// What an embedding prefix did. Each experiment is a branch of the session's trace.
namespace genscope {

/// Embedding rows that have been fed together.
struct Prefix {
    int64_t row = 0;
    int64_t step = 0;             // that it was given to
    std::vector<int64_t> slots;   // of its rows, in order
    std::vector<Segment> inputs;  // all that this step was given
    size_t index = 0;             // its own place among those

    const Segment& segment() const { return inputs[index]; }
};

/// The last step, up to this one, that fed embedding rows to that row of the batch.
std::optional<int64_t> lastFeedOfEmbeddings(const TraceReader& trace, int64_t step, int64_t row);
/// The one that this step fed last. Nothing if the trace does not hold its rows.
std::optional<Prefix> prefixFedAt(const TraceReader& trace, int64_t step, int64_t row);

/// The share of attention that a step's last position gave to each of a prefix's rows. Heads rest their attention on
/// slots whose values are near zero, so a row counts for less as far as its value is shorter than the head's median.
struct HeadShares {
    std::vector<int64_t> layers;  // that have attention
    FloatArray shares;            // [layers, heads, the prefix's rows]; NaN for a head that a layer lacks
};
HeadShares headsReading(Target& target, Place place, const Prefix& prefix, const Progress& progress = {});

/// One token that came after a prefix, and what the model makes of the same text without that.
struct TokenEffect {
    int64_t step = 0;
    int64_t token = kNoToken;
    double with = 0;  // its probability
    double without = 0;
    int64_t likeliestWithout = kNoToken;
    double moved = 0;  // the share of all probability that lies on other tokens: the total variation distance
};
/// For the first tokens after it, up to the next input.
std::vector<TokenEffect> effectOf(DebugSession& session, const TraceReader& trace, const Prefix& prefix,
                                  const RunOptions& options, const Progress& progress = {});

/// Other rows in a prefix's place, and what was generated with them.
struct PrefixVariant {
    std::string label;
    FloatArray rows;
    int64_t branch = 0;
    std::vector<int64_t> tokens;
};
PrefixVariant scaled(const Prefix& prefix, double factor);
/// With that `share` of the other. The shorter one is stretched, by repeating its rows.
PrefixVariant blended(const Prefix& prefix, const Segment& other, double share);
/// Fills in its branch and its tokens.
void runVariant(DebugSession& session, const TraceReader& trace, const Prefix& prefix, const RunOptions& options,
                PrefixVariant& variant, const Progress& progress = {});

}  // namespace genscope
