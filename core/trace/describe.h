#pragma once

#include <functional>
#include <span>

#include "core/trace/records.h"

/// Records in words, the same for the command line and the window.
namespace genscope {

using PieceOf = std::function<std::optional<std::string>(int64_t id)>;

/// The tokens' pieces joined, so that a character split across tokens comes out whole. Nothing if no piece is known.
std::optional<std::string> textOf(std::span<const int64_t> ids, const PieceOf& pieceOf);

/// A hand-written loop shows its choice only by feeding it to the `next` step, which may be null.
int64_t chosenAt(const StepOutline& step, const StepOutline* next, int64_t row);

/// The tokens chosen in each row.
std::vector<std::vector<int64_t>> chosenByRow(std::span<const StepOutline> steps);

/// "prompt", "embedding", ...
const char* nameOf(Origin origin);

/// "8 embedding rows, 5 prompt tokens", over all rows.
std::string describeFed(const StepOutline& step);

/// "0–12", or the shape if there is not one position for each thing fed.
std::string describePositions(const StepOutline& step, int64_t row);

/// The text in quotes, "ids 1,2,3" or "8 embedding rows from space.npy".
std::string describeSegment(const Segment& segment);

/// "branch 1, from step 4: fault off"
std::string describeBranch(const Branch& branch);

/// " of request 7" on a server, " of sequence 7" where a row holds several, " of row 2" in a batch, or nothing.
std::string describeOwner(const StepRecord& step, const SequenceRecord& sequence);

/// A line of a program.
struct SourceLine {
    std::string file;
    int64_t number = 0;  // from 1; 0 if there is none
    std::string text;
};

/// From a step's "FILE:LINE: TEXT".
SourceLine sourceLineOf(const std::string& source);

/// Its facts, its cause and its fix.
std::string messageOf(const Finding& finding);

/// "steps 1–9, layer 2", after its trace, rank and branch where those matter.
std::string describePlace(const Finding& finding);

/// Why a trace without an ending is incomplete.
std::string describeUnclosed();
/// How many steps the reference checked, and how tightly. Empty if none was run.
std::string describeCoverage(const Verdict& verdict);

/// For a verdict without findings. It says "No findings" only if all was judged.
std::string describeNoFindings(const Verdict& verdict, int64_t steps);

/// A line for each reason that the verdict is incomplete.
std::vector<std::string> describeLost(const Verdict& verdict);

/// Those, and a line for each other thing that the verdict could not judge, with the reason.
std::vector<std::string> describeUnjudged(const Verdict& verdict);
/// Those, then the witnesses that were heard, and what the program may do on purpose.
std::vector<std::string> describeScope(const Verdict& verdict);

/// Those that are set, such as "min_p=0.05".
std::vector<std::string> describeLimits(const TokenLimits& limits);

/// As the flags of `genscope-cli run`.
std::string describeOptions(const SessionInfo& session);

/// "sliding attention + MLP"
std::string describeKind(const LayerInfo& layer);

/// "heads 8, kv heads 2"
std::string describeSizes(const ModuleInfo& block);

/// "nemotron_h, 10 layers, 0.9 M parameters, float32"
std::string describeModel(const ModelInfo& model);

/// Bytes of weights, in the order of the model's devices.
std::vector<Holding> weightsByDevice(const ModelInfo& model);

}  // namespace genscope
