#include "core/check/misreads.h"

#include <fmt/format.h>

#include "core/base/strings.h"

namespace genscope {
namespace {

std::string nameOf(const Evidence& seen, int64_t id) {
    const Request* request = seen.ledger.findRequest(id);
    const std::string name = request != nullptr ? request->name : seen.nameOfEnded ? seen.nameOfEnded(id) : "";
    return fmt::format("request {}{}", id, name.empty() ? "" : " (" + printable(name) + ")");
}

/// `facts` end with the step that wrote the block.
Observation describePrefixHit(const Misread& read, const std::string& facts) {
    const auto& [due, found] = std::tie(read.due, read.found);
    if (found.adapter != due.adapter)
        return {facts + " with another adapter.", "The prefix cache's block hash leaves out the adapter.",
                "Include it in the hash."};
    if (found.position != due.position || found.last == due.last) {
        const std::string what =
            found.position != due.position ? fmt::format("its position {}", found.position) : "the same token";
        return {fmt::format("{} as {}, after a different prefix.", facts, what),
                "The prefix cache's block hash probably leaves out some of the tokens before the block.",
                "Chain each block's hash to its parent's hash."};
    }
    if (found.isRow != due.isRow) {
        return {facts + (found.isRow ? " from an embedding row, but this request has a token there."
                                     : " from a token, but this request has an embedding row there."),
                "The prefix cache's block hash does not say which positions take embeddings.",
                "Include that in the hash."};
    }
    if (due.isRow) {
        return {facts + " from another embedding row.",
                "The prefix cache's block hash leaves out the embeddings or the image.", "Include them in the hash."};
    }
    return {facts + " from another token.", "The prefix cache still lists a block that has been reallocated.",
            "Drop a block's hash when the block is reused."};
}

/// Whether this step changed the table's entry for a position that was written earlier.
bool wasRemapped(const Evidence& seen, const Misread& read) {
    for (const PagedKeys& keys : seen.step.pool->keys) {
        if (read.kind != Misread::Kind::Overwritten || keys.layers.front() != read.layer) continue;
        for (const TableChange& change : keys.changes) {
            const Range places{change.first, change.first + std::ssize(change.blocks)};
            if (change.sequence == read.sequence && places.contains(read.due.position / keys.blockSize)) return true;
        }
    }
    return false;
}

Observation describeKeys(const Evidence& seen, const Misread& read, const std::string& reader) {
    const bool isHit = read.kind == Misread::Kind::PrefixHit;
    const std::string reads = fmt::format("{} {}reads position {} from block {}", reader,
                                          isHit ? "has a prefix hit and " : "", read.due.position, read.place);
    const std::string writer =
        fmt::format("Step {} wrote that block for {}", read.found.step, nameOf(seen, read.found.request));
    if (isHit) return describePrefixHit(read, reads + ". " + writer);
    const int64_t slot =
        read.due.position - seen.sequences()[read.sequence].past + seen.sequences()[read.sequence].begin;
    for (const PagedKeys& keys : seen.step.pool->keys) {
        if (read.kind != Misread::Kind::NotStored || keys.layers.front() != read.layer) continue;
        const int64_t stored = keys.slots[slot];
        if (stored == (read.place * keys.blockSize) + (read.due.position % keys.blockSize)) break;
        const std::string where =
            fmt::format("stored in slot {} of block {}", stored % keys.blockSize, stored / keys.blockSize);
        return {fmt::format("{}, but that key was {}.", reads, stored < 0 ? "not stored" : where),
                "The slot mapping and the block table disagree.",
                "Compute each slot from the block table's entry for that position."};
    }
    if (read.found.prefix == 0) {
        return {reads + ", which has been cleared or was never written.",
                "The block was probably freed while the request still needed it.",
                "Keep a block until the last query that attends to it has run."};
    }
    if (read.found.request == read.due.request) {
        return {fmt::format("{}, which holds its own position {} from step {}.", reads, read.found.position,
                            read.found.step),
                "The request's block table probably has a wrong entry.",
                "Give each part of the sequence its own block."};
    }
    const std::string facts = fmt::format("{}. {}, which is another request.", reads, writer);
    if (wasRemapped(seen, read)) {
        return {facts, "This step changed the reader's block table to point there instead of at its own block.",
                "Swap a block only for one that holds the same prefix."};
    }
    return {facts, "The block was given to both requests.",
            "Free a block only when no live request holds it, and copy a shared block before writing to it."};
}

Observation describeState(const Evidence& seen, const Misread& read, const std::string& reader) {
    const int64_t past = seen.sequences()[read.sequence].past;
    const bool isKnown = read.found.prefix != 0;
    if (!isKnown && read.found.last == 0) {
        return {fmt::format("{} starts from a zero state in slot {}, so it has forgotten {}.", reader, read.place,
                            countOf(past, "position")),
                "The step is probably mistaken for the start of the prompt.",
                "Mark the request as having an initial state."};
    }
    const std::string source =
        isKnown ? fmt::format("the state that step {} left for {}, after {}", read.found.step,
                              nameOf(seen, read.found.request), countOf(read.found.position + 1, "position"))
                : "a state that no recorded step left";
    const std::string expected = past == 0
                                     ? "is new and should start from a zero state"
                                     : "should continue from the state after its own " + countOf(past, "position");
    const std::string facts = fmt::format("{} {}, but slot {} holds {}.", reader, expected, read.place, source);
    if (past == 0 && seen.sequences()[read.sequence].fed == 1) {
        return {facts, "Its one-token prompt is probably mistaken for a decode step, which always reads the slot.",
                "Run it as a prefill, or clear the slot when it is allocated."};
    }
    if (past == 0)
        return {facts, "The slot was reused without being reset.", "Mark a new request as having no initial state."};
    if (isKnown && read.found.request == read.due.request)
        return {facts, "The state was probably not moved or rolled back with the request.", "Keep the two in sync."};
    return {facts, "", "Check for a stale slot index, and do not share a request's slot with another until it ends."};
}

}  // namespace

Outcome misread(const Evidence& seen, Misread::Kind kind) {
    const Misread* read = seen.ledger.pool().find(kind);
    if (read == nullptr) return {};
    const FedSequence& sequence = seen.sequences()[read->sequence];
    const std::string reader =
        fmt::format("At step {}, {}", seen.step.step, nameOf(seen, sequence.request.value_or(0)));
    const auto writer = read->found.prefix != 0 ? std::optional(read->found.request) : std::nullopt;
    const bool isState = kind == Misread::Kind::State;
    Observation observation = (isState ? describeState : describeKeys)(seen, *read, reader);
    observation.layer = read->layer;
    observation.row = sequence.row;
    observation.marks = {{.row = sequence.row,
                          .slot = read->due.position,
                          .expected = isState ? "its own state" : "its own key",
                          .seen = "another",
                          .place = {{isState, read->layer, read->place, writer, read->found.step}}}};
    observation.request = sequence.request;
    return observation;
}

}  // namespace genscope
