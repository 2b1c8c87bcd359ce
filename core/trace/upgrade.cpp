#include "core/trace/upgrade.h"

#include <algorithm>
#include <utility>

#include "core/base/strings.h"

namespace genscope::upgrade {
namespace {

constexpr int64_t kRows = int64_t{1} << 16;
constexpr int64_t kCaches = int64_t{1} << 24;

/// In format 1, a sequence is a row of a cache.
int64_t sequenceOf(const StepRecord& record, int64_t row) {
    return (record.cache ? (*record.cache & (kCaches - 1)) + 1 : 0) * kRows + row;
}

/// A part of a row, with the row's slots that lead up to it.
struct Part {
    SequenceRecord sequence;
    Runs earlier;

    Runs slots(const StepRecord& record) const {
        const int64_t begin = record.past + sequence.begin;
        return unite(earlier, Runs{{begin, begin + sequence.fed}});
    }
};

/// Packed sequences and speculation trees were one row, and only their positions and mask tell them apart.
std::vector<Part> partsOf(const StepRecord& record, const MaskRecord& mask, const SequenceRecord& whole,
                          bool followsPadding) {
    constexpr size_t kMostParts = 4096;
    const int64_t row = whole.row;
    std::vector<Part> parts{{whole, {{0, record.past}}}};
    for (int64_t index = 0; index < record.fed && parts.size() < kMostParts; ++index) {
        const int64_t slot = record.past + index;
        const bool isAfterPadding = index == 0 ? followsPadding : record.originAt(row, index - 1) == Origin::Padding;
        const auto position = record.positionAt(row, index);
        if (slot == 0 || isAfterPadding || !position || record.originAt(row, index) == Origin::Padding) continue;
        const Runs seen = slotsSeen(mask, row, index);
        if (holds(seen, slot - 1) || !holds(seen, slot)) continue;
        const Runs others = intersect(seen, Runs{{0, slot}});
        const int64_t last = others.empty() ? -1 : others.back().end - 1;
        const bool agrees = last >= record.past     ? record.positionAt(row, last - record.past) == *position - 1
                            : last < 0 && index > 0 ? record.positionAt(row, index - 1) != *position - 1
                                                    : countIn(others) == *position;
        if (!agrees) continue;
        const auto parent = std::find_if(parts.rbegin(), std::prev(parts.rend()),
                                         [&](const Part& part) { return record.past + part.sequence.begin <= last; });
        Part part{whole, intersect(parent->slots(record), Runs{{0, last + 1}})};
        part.sequence.id = (kCaches + std::ssize(parts)) * kRows + row;
        part.sequence.parent = index == 0 ? whole.parent.value_or(whole.id) : parent->sequence.id;
        part.sequence.begin = index;
        part.sequence.fed = record.fed - index;
        part.sequence.past = countIn(part.earlier);
        parts.back().sequence.fed = index - parts.back().sequence.begin;
        if (index == 0) {
            // Later steps count this row's slots as they lie, so its own number must no longer stand for them.
            part.sequence.id = whole.id;
            parts.clear();
        }
        parts.push_back(std::move(part));
    }
    return parts;
}

/// Counts the keys of a part's queries along its own sequence.
void renumber(MaskRecord& mask, const StepRecord& record, const Part& part) {
    const Runs slots = part.slots(record);
    const auto rankOf = [&](int64_t slot) { return countIn(intersect(slots, Runs{{0, slot}})); };
    for (int64_t index = part.sequence.begin; index < part.sequence.begin + part.sequence.fed; ++index) {
        Runs& runs = mask.runs[part.sequence.row * mask.queries + index];
        Runs ranks;
        for (const Range run : intersect(runs, slots)) ranks = unite(ranks, Runs{{rankOf(run.begin), rankOf(run.end)}});
        runs = std::move(ranks);
    }
}

/// With a line for each row, and key 0 at slot 0.
void spellOut(MaskRecord& mask, int64_t rows) {
    std::vector<Runs> runs;
    for (int64_t place = 0; place < rows * mask.queries; ++place)
        runs.push_back(slotsSeen(mask, place / mask.queries, place % mask.queries));
    mask = {mask.kind, rows, mask.queries, mask.firstKey + mask.keys, 0, std::move(runs), mask.implied};
}

}  // namespace

void addSequences(StepRecord& record, const StepOutline* before, const SessionInfo& session) {
    const auto attends = [&](const MaskRecord& mask) { return mask.kind != kRecurrent && fits(mask, record); };
    const auto mask = std::ranges::find_if(record.masks, attends);
    const bool mayPart = !session.holdsSequence && mask != record.masks.end() && !record.positions.shape.empty() &&
                         record.positions.shape.back() == record.fed && record.positionAxes() == 1;
    std::vector<Part> parts;
    for (int64_t row = 0; row < record.rows; ++row) {
        SequenceRecord whole{.id = row, .request = row, .row = row, .fed = record.fed, .past = record.past};
        if (!session.holdsSequence) {
            const RowRecord outcome = record.rowRecords.empty() ? RowRecord() : record.rowRecords[row];
            whole.id = sequenceOf(record, row);
            whole.request = parseInteger(outcome.request);
            if (outcome.parent) whole.parent = sequenceOf(record, *outcome.parent);
        }
        const bool followsPadding = before == nullptr || row >= before->rows || before->origins[row].ends_with('_');
        std::ranges::move(mayPart ? partsOf(record, *mask, whole, followsPadding) : std::vector<Part>{{whole}},
                          std::back_inserter(parts));
    }
    const bool hasParted = std::ranges::any_of(
        parts, [&](const Part& part) { return part.sequence.past != record.past || part.sequence.begin > 0; });
    for (MaskRecord& each : record.masks) {
        if (!hasParted || !attends(each)) continue;
        spellOut(each, record.rows);
        for (const Part& part : parts) renumber(each, record, part);
    }
    record.sequences.clear();
    for (Part& part : parts) record.sequences.push_back(std::move(part.sequence));
}

void addRequests(const StepRecord& record, std::map<int64_t, Request>& requests) {
    for (const SequenceRecord& sequence : record.sequences) {
        if (!sequence.request) continue;
        const Request first{*sequence.request, record.step, true, record.source};
        Request& request = requests.try_emplace(first.id, first).first->second;
        if (request.step != record.step) continue;
        request.settings = record.settings;
        Prompt& prompt = request.prompts.emplace_back();
        for (int64_t index = sequence.begin; index < sequence.begin + sequence.fed; ++index) {
            if (record.originAt(sequence.row, index) == Origin::Padding) extend(prompt.padding, index - sequence.begin);
            prompt.ids.push_back(record.idAt(sequence.row, index));
            const FedEmbedding* embedding = record.findEmbedding(sequence.row, index);
            if (embedding != nullptr && prompt.ids.back() == kNoToken) prompt.digests.push_back(embedding->digest);
        }
    }
}

bool isOfFirstRecorder(const SessionInfo& session) {
    return session.writer == "genscope recorder 0.1.0";
}

void sortRemarks(Ending& ending) {
    for (std::string& remark : std::exchange(ending.remarks, {})) {
        const bool losesNothing = remark.starts_with("some steps were not verified") ||
                                  remark.starts_with("compiled code runs eagerly") ||
                                  remark.starts_with("continuous batching is unlike");
        (losesNothing ? ending.remarks : ending.lost).push_back(std::move(remark));
    }
}

}  // namespace genscope::upgrade
