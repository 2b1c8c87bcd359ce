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

std::string whyPrefixHitDiffers(const Misread& read) {
    const auto& [due, found] = std::tie(read.due, read.found);
    if (found.adapter != due.adapter)
        return "with another adapter. The prefix cache's key for a block leaves the adapter out. Hash it too";
    if (found.position != due.position) {
        return fmt::format(
            "for its position {}, after another prefix. The prefix cache's key for a block probably "
            "leaves out the blocks before it. Chain each block's hash to its parent's",
            found.position);
    }
    if (found.last == due.last) {
        return "for the same token after another prefix. The prefix cache's key for a block probably leaves out some "
               "of what came before it. Chain each block's hash to its parent's";
    }
    if (found.isRow != due.isRow) {
        return fmt::format(
            "from {}, where this request has {}. The prefix cache's key for a block does not say which "
            "positions take embeddings. Hash that too",
            found.isRow ? "an embedding row" : "a token", due.isRow ? "an embedding row" : "a token");
    }
    if (due.isRow)
        return "from another embedding row. The prefix cache's key for a block leaves the embeddings or the image out. "
               "Hash them too";
    return "from another token. The prefix cache still lists a block that has been given out again. Drop a block's "
           "hash "
           "when the block is reused";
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

std::string describeKeys(const Evidence& seen, const Misread& read, const std::string& reader) {
    const std::string where = fmt::format("position {} from block {}", read.due.position, read.place);
    const std::string writer = fmt::format("step {} wrote for {}", read.found.step, nameOf(seen, read.found.request));
    if (read.kind == Misread::Kind::PrefixHit) {
        return fmt::format("{} has a prefix hit, and reads {}, which {} {}", reader, where, writer,
                           whyPrefixHitDiffers(read));
    }
    const int64_t slot =
        read.due.position - seen.sequences()[read.sequence].past + seen.sequences()[read.sequence].begin;
    for (const PagedKeys& keys : seen.step.pool->keys) {
        if (read.kind != Misread::Kind::NotStored || keys.layers.front() != read.layer) continue;
        const int64_t stored = keys.slots[slot];
        if (stored == (read.place * keys.blockSize) + (read.due.position % keys.blockSize)) break;
        return fmt::format(
            "{} reads {}, but its key was {}. The slot mapping and the block table disagree. Make each "
            "slot from the table's block for that position",
            reader, where,
            stored < 0
                ? "not stored"
                : fmt::format("stored in slot {} of block {}", stored % keys.blockSize, stored / keys.blockSize));
    }
    if (read.found.prefix == 0) {
        return fmt::format(
            "{} reads {}, which has been cleared or never written. The block was probably freed while "
            "the request still needs it. Keep it until the last query that sees it has run",
            reader, where);
    }
    if (read.found.request == read.due.request) {
        return fmt::format(
            "{} reads {}, which holds its position {} from step {}. Its block table probably has a wrong "
            "entry there. Give each part of the sequence a block of its own",
            reader, where, read.found.position, read.found.step);
    }
    if (wasRemapped(seen, read)) {
        return fmt::format(
            "{} reads {}, which {}, another request. Its block table was pointed there at this step, in place of its "
            "own block. Exchange a block only for one that holds the same prefix",
            reader, where, writer);
    }
    return fmt::format(
        "{} reads {}, which {}, another request. The block was given to both. Free a block only when no "
        "live request holds it, and copy a shared one before writing to it",
        reader, where, writer);
}

std::string describeState(const Evidence& seen, const Misread& read, const std::string& reader) {
    const int64_t past = seen.sequences()[read.sequence].past;
    const bool isKnown = read.found.prefix != 0;
    if (!isKnown && read.found.last == 0) {
        return fmt::format(
            "{} starts from a zero state in slot {}, so it has forgotten {}. The step is probably taken "
            "for the start of its prompt. Mark it as having an initial state",
            reader, read.place, countOf(past, "position"));
    }
    const std::string source =
        isKnown ? fmt::format("the state that step {} left for {}, after {}", read.found.step,
                              nameOf(seen, read.found.request), countOf(read.found.position + 1, "position"))
                : "a state that no recorded step left";
    if (past == 0) {
        return fmt::format(
            "{} is new and should start from zero, but slot {} hands it {}. {}", reader, read.place, source,
            seen.sequences()[read.sequence].fed == 1
                ? "Its one-token prompt is probably taken for a decode, which always reads its slot. Run "
                  "it as a prefill, or clear the slot when it is given out"
                : "The slot is reused as an earlier request left it. Mark a new request as having no "
                  "initial state");
    }
    return fmt::format("{} should go on from the state after its own {}, but slot {} hands it {}. {}", reader,
                       countOf(past, "position"), read.place, source,
                       isKnown && read.found.request == read.due.request
                           ? "The state was probably not moved or rolled back with the request. Keep it in step"
                           : "The slot is probably shared with another request, or its index is stale. Keep each "
                             "request's slot for it alone until it ends");
}

}  // namespace

Outcome misread(const Evidence& seen, Misread::Kind kind) {
    const Misread* read = seen.ledger.pool().find(kind);
    if (read == nullptr) return {};
    const FedSequence& sequence = seen.sequences()[read->sequence];
    const std::string reader = nameOf(seen, sequence.request.value_or(0));
    const auto writer = read->found.prefix != 0 ? std::optional(read->found.request) : std::nullopt;
    const bool isState = kind == Misread::Kind::State;
    return Observation{.facts = fmt::format("At step {}, {}.", seen.step.step,
                                            (isState ? describeState : describeKeys)(seen, *read, reader)),
                       .layer = read->layer,
                       .row = sequence.row,
                       .marks = {{.row = sequence.row,
                                  .slot = read->due.position,
                                  .expected = isState ? "its own state" : "its own key",
                                  .seen = "another",
                                  .place = {{isState, read->layer, read->place, writer, read->found.step}}}},
                       .request = sequence.request};
}

}  // namespace genscope
