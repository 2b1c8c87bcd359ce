#include "app/ggml_recorder/sequences.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <ranges>

namespace genscope::ggml {
namespace {

constexpr size_t kMostNodes = size_t{1} << 22;
constexpr size_t kMostLanes = 1024;

size_t digestOf(std::string_view bytes) {
    return std::hash<std::string_view>()(bytes) | 1U;
}

std::uint64_t mixed(std::uint64_t before, std::uint64_t value) {
    const std::array<std::uint64_t, 2> pair{before, value};
    return digestOf({reinterpret_cast<const char*>(pair.data()), sizeof pair});
}

int64_t cellBytesOf(const KeyGroup& group) {
    return static_cast<int64_t>(group.keys->strides[1]);
}

/// The last layer's key depends on the whole prefix.
size_t digestOfCell(const KeyGroup& group, int64_t cell) {
    constexpr int64_t kSampled = 64;
    std::string scratch;
    return digestOf(
        group.keys->root().read(cell * cellBytesOf(group), std::min(kSampled, cellBytesOf(group)), scratch));
}

/// Of the first recurrent layer and the last.
Digest digestOfState(const Graph& graph, int64_t row) {
    constexpr int64_t kSampled = 1024;
    std::string scratch;
    std::uint64_t digest = 0;
    for (const StateCache& state : graph.states) {
        if (state.layer != graph.states.front().layer && state.layer != graph.states.back().layer) continue;
        digest = mixed(digest,
                       digestOf(state.cache->read(row * state.rowBytes, std::min(kSampled, state.rowBytes), scratch)));
    }
    return Digest{digest};
}

template <typename Word>
Runs unmasked(const char* line, int64_t count, int64_t first, Word hidden) {
    Runs runs;
    for (int64_t cell = 0; cell < count; ++cell) {
        Word word{};
        std::memcpy(&word, line + (cell * sizeof word), sizeof word);
        if (word == hidden) continue;
        if (runs.empty() || runs.back().end != first + cell) runs.push_back({first + cell, first + cell});
        ++runs.back().end;
    }
    return runs;
}

Fed::Keys keysFedTo(const KeyGroup& group, int64_t count) {
    Fed::Keys keys{group.cells != nullptr ? group.cells->integers() : std::vector<int64_t>(count)};
    const int64_t cellBytes = cellBytesOf(group);
    if (group.cells == nullptr) std::iota(keys.written.begin(), keys.written.end(), group.offset.value() / cellBytes);
    const Tensor& mask = *group.mask;
    const int64_t queries = count / mask.sizes[3];
    if (std::ssize(keys.written) != count || queries * mask.sizes[3] != count || queries > mask.sizes[1])
        throw std::runtime_error("its mask does not have a line for each token");
    std::string scratch;
    const char* lines = mask.read(0, mask.bytes(), scratch).data();
    for (int64_t token = 0; token < count; ++token) {
        const int64_t stream = token / queries;
        const char* line = lines + (stream * mask.strides[3]) + (token % queries * mask.strides[1]);
        const auto first = static_cast<int64_t>(group.keys->viewOffset + (stream * group.keys->strides[3])) / cellBytes;
        // Both are minus infinity.
        keys.seen.push_back(mask.strides[0] == 4 ? unmasked<std::uint32_t>(line, mask.sizes[0], first, 0xFF800000U)
                                                 : unmasked<std::uint16_t>(line, mask.sizes[0], first, 0xFC00U));
    }
    return keys;
}

template <typename Visit>
void forEachIn(const Runs& runs, Visit visit) {
    for (const Range run : runs) {
        for (int64_t index = run.begin; index < run.end; ++index) visit(index);
    }
}

Runs runsOfAll(std::vector<int64_t> indices) {
    std::ranges::sort(indices);
    indices.erase(std::ranges::unique(indices).begin(), indices.end());
    return toRuns(indices);
}

}  // namespace

Fed Fed::read(const Graph& graph) {
    const int64_t count = graph.tokenCount();
    Fed fed{graph.tokens != nullptr ? graph.tokens->integers() : std::vector<int64_t>(count, kNoToken)};
    std::string scratch;
    for (int64_t row = 0; graph.embeddings != nullptr && row < count; ++row) {
        const auto bytes = static_cast<int64_t>(graph.embeddings->strides[1]);
        fed.rows.push_back(Digest{digestOf(graph.embeddings->read(row * bytes, bytes, scratch))});
    }
    if (graph.positions != nullptr) (fed.positions = graph.positions->integers()).resize(count);
    fed.outputs = graph.outputs != nullptr ? graph.outputs->integers() : std::vector<int64_t>(count);
    if (graph.outputs == nullptr) std::iota(fed.outputs.begin(), fed.outputs.end(), 0);
    for (const KeyGroup& group : graph.groups) fed.groups.push_back(keysFedTo(group, count));
    return fed;
}

Sequences::Cell& Sequences::cellAt(size_t group, int64_t cell) {
    std::vector<Cell>& cells = cells_[group];
    if (cell >= std::ssize(cells)) cells.resize(cell + 1);
    return cells.at(cell);
}

void Sequences::verify(const Graph& graph, const Fed& fed, int64_t token) {
    for (size_t group = 0; group < cells_.size(); ++group) {
        forEachIn(fed.groups[group].seen[token], [&](int64_t index) {
            Cell& cell = cellAt(group, index);
            if (cell.node == kBeingWritten || cell.node >= firstNode_) return;
            const size_t digest = digestOfCell(graph.groups[group], index);
            if (digest == cell.digest) return;
            const auto known = byContent_.find(digest);
            cell = {known == byContent_.end() ? kNone : known->second, digest, true};
        });
    }
}

bool Sequences::isOn(const Lane& lane, int64_t node) const {
    const int64_t index = nodes_[node].slot - lane.first;
    return Range{0, std::ssize(lane.path)}.contains(index) && nodes_[lane.path[index]].prefix == nodes_[node].prefix;
}

/// Then one cell is enough to look at.
bool Sequences::continuesPlainly(const Graph& graph, const Fed& fed, int64_t token, int64_t parent) {
    const auto found = parent < 0 ? lanes_.end() : lanes_.find(nodes_[parent].request);
    if (found == lanes_.end() || found->second.path.back() != parent) return false;
    const Lane& lane = found->second;
    bool isPlain = fed.positions.empty() || fed.positions[token] == nodes_[parent].position + 1;
    for (size_t group = 0; group < cells_.size() && lane.first == 0; ++group) {
        forEachIn(fed.groups[group].seen[token], [&](int64_t index) {
            const int64_t node = cellAt(group, index).node;
            isPlain &= node == kBeingWritten || (node >= 0 && isOn(lane, node));
        });
    }
    const Cell& last = cellAt(widest_, lane.lastPlace);
    return isPlain && last.node == parent && last.digest == digestOfCell(graph.groups[widest_], lane.lastPlace);
}

int64_t Sequences::latestSeen(const Fed& fed, int64_t token, bool& hasUnknown) {
    // The patches of an image may share a position.
    const int64_t end = fed.positions.empty() ? INT64_MAX : fed.positions[token] + (fed.rows.empty() ? 0 : 1);
    const Fed::Keys& keys = fed.groups[widest_];
    const auto rankOf = [&](int64_t node) { return std::pair(nodes_[node].position, node); };
    hasUnknown = false;
    if (token > 0 && !fed.positions.empty() && fed.positions[token - 1] == end - 1 &&
        holds(keys.seen[token], keys.written[token - 1]))
        return firstNode_ + token - 1;
    int64_t latest = kNone;
    forEachIn(keys.seen[token], [&](int64_t index) {
        const int64_t node = cellAt(widest_, index).node;
        hasUnknown |= node == kNone;
        if (node >= 0 && nodes_[node].position < end && (latest < 0 || rankOf(node) > rankOf(latest))) latest = node;
    });
    return latest;
}

Sequences::Node Sequences::nodeFor(const Graph& graph, const Fed& fed, int64_t token) {
    int64_t parent = kNone;
    bool hasUnknown = false;
    if (!cells_.empty()) {
        parent = latestSeen(fed, token, hasUnknown);
        if (parent < firstNode_ && !continuesPlainly(graph, fed, token, parent)) {
            verify(graph, fed, token);
            parent = latestSeen(fed, token, hasUnknown);
        }
        const bool isNext =
            parent >= 0 && (fed.positions.empty() || nodes_[parent].position + 1 == fed.positions[token]);
        if (hasUnknown && !isNext && parent < firstNode_) parent = kNone;
    } else if (const int64_t length = fed.size() / std::ssize(statesBefore_); token % length > 0) {
        parent = firstNode_ + token - 1;
    } else if (const Digest state = statesBefore_[token / length]; state != Digest{}) {
        const auto known = byContent_.find(static_cast<size_t>(state));
        hasUnknown = known == byContent_.end();
        parent = hasUnknown ? kNone : known->second;
    }
    Node node{
        .parent = parent, .id = fed.ids[token], .row = fed.rows.empty() ? Digest{} : fed.rows[token], .step = step_};
    const int64_t unknownPast = fed.positions.empty() ? 1 : std::max<int64_t>(fed.positions[token], 0);
    node.slot = parent >= 0 ? nodes_[parent].slot + 1 : hasUnknown ? unknownPast : 0;
    node.position = fed.positions.empty() ? node.slot : fed.positions[token];
    const std::uint64_t start = node.slot > 0 ? nodes_.size() + 1 : 0;
    node.prefix = mixed(parent >= 0 ? nodes_[parent].prefix : start, node.id + static_cast<std::uint64_t>(node.row));
    return node;
}

/// Several tokens after a prediction are a new prompt, unless each gets logits, as a draft's do.
Sequences::Lane* Sequences::laneToContinue(const Fed& fed, const Run& run, bool isDrafting) {
    const int64_t parent = nodes_[firstNode_ + run.tokens[0]].parent;
    const auto found = parent < 0 ? lanes_.end() : lanes_.find(nodes_[parent].request);
    if (found == lanes_.end() || found->second.lastStep == step_ || !isOn(found->second, parent)) return nullptr;
    Lane& lane = found->second;
    bool hasMoved = false;
    for (size_t group = 0; group < cells_.size() && lane.first == 0; ++group)
        forEachIn(fed.groups[group].seen[run.tokens[0]],
                  [&](int64_t cell) { hasMoved |= cellAt(group, cell).isLoaded; });
    if (lane.path.back() != parent && !lane.wasDrafting) return nullptr;
    if (!hasMoved && (!lane.hasPredicted || run.tokens.size() == 1 || isDrafting)) return &lane;
    lane.lastPlace = kNone;  // the new request takes its place
    return nullptr;
}

Sequences::Lane& Sequences::newLane(const Graph& graph, int64_t head) {
    Lane lane{{.id = requests_++, .step = step_}};
    for (int64_t node = nodes_[head].parent; node >= 0; node = nodes_[node].parent) lane.path.push_back(node);
    std::ranges::reverse(lane.path);
    lane.first = nodes_[head].slot - std::ssize(lane.path);
    // A reader takes a prefix that is reused to have been fed at its slots' own positions.
    const auto isInPlace = [&](int64_t node) { return nodes_[node].position == nodes_[node].slot; };
    lane.request.inferred = lane.first > 0 || !std::ranges::all_of(lane.path, isInPlace);
    if (graph.adapters != 0) lane.request.attachments = {{"lora", {}, Digest{graph.adapters}, "adapter"}};
    return lanes_[lane.request.id] = std::move(lane);
}

void Sequences::place(const Graph& graph, const Fed& fed, Run& run, Step& step) {
    const auto outputs = std::ranges::count_if(
        fed.outputs, [&](int64_t token) { return std::ranges::binary_search(run.tokens, token); });
    const bool isDrafting = outputs > 1;
    const int64_t head = firstNode_ + run.tokens[0];
    Lane* known = laneToContinue(fed, run, isDrafting);
    Lane& lane = known != nullptr ? *known : newLane(graph, head);
    run.record = {.id = lane.request.id,
                  .request = lane.request.id,
                  .begin = std::ssize(step.origins),
                  .fed = std::ssize(run.tokens),
                  .past = nodes_[head].slot};
    lane.path.resize(run.record.past - lane.first);
    for (const int64_t token : run.tokens) {
        lane.path.push_back(firstNode_ + token);
        nodes_[firstNode_ + token].request = lane.request.id;
        const Origin origin = !fed.rows.empty()   ? Origin::Embedding
                              : lane.hasPredicted ? Origin::Generated
                                                  : Origin::Prompt;
        step.origins += static_cast<char>(origin);
    }
    if (!lane.hasPredicted) {
        Request& request = step.requests.emplace_back(lane.request);
        Prompt& prompt = request.prompts.emplace_back(Prompt{.past = lane.first});
        for (const int64_t node : lane.path) {
            prompt.ids.push_back(nodes_[node].id);
            if (nodes_[node].id == kNoToken) prompt.digests.push_back(nodes_[node].row);
        }
    }
    lane.hasPredicted |= outputs > 0;
    lane.wasDrafting = isDrafting;
    lane.lastStep = step_;
    for (PagedStates& states : step.pool.states) {
        const int64_t sequence = run.tokens[0] / (fed.size() / std::ssize(statesBefore_));
        states.slots.push_back(lane.lastPlace = graph.states.front().firstTarget + sequence);
        states.before.push_back(statesBefore_[sequence]);
    }
    if (!cells_.empty()) lane.lastPlace = fed.groups[widest_].written[run.tokens.back()];
    for (size_t group = 0; group < cells_.size(); ++group) {
        addTable(fed, group, run, known == nullptr, step);
        addMask(fed, group, run, step);
    }
}

/// A cell is a block of one slot.
void Sequences::addTable(const Fed& fed, size_t group, const Run& run, bool isNew, Step& step) {
    const Lane& lane = lanes_.at(run.record.id);
    PagedKeys& keys = step.pool.keys[group];
    TableChange change{&run - step.runs.data(), isNew && lane.first == 0 ? 0 : run.record.past};
    change.blocks.resize(run.record.past - change.first);
    forEachIn(change.blocks.empty() ? Runs() : fed.groups[group].seen[run.tokens[0]], [&](int64_t index) {
        Cell& cell = cellAt(group, index);
        if (cell.node < 0 || nodes_[cell.node].slot >= run.record.past || !isOn(lane, cell.node)) return;
        change.blocks[nodes_[cell.node].slot] = index;
        if (std::exchange(cell.isLoaded, false)) keys.loaded.push_back(index);
    });
    for (const int64_t token : run.tokens)
        change.blocks.push_back(keys.slots.emplace_back(fed.groups[group].written[token]));
    keys.changes.push_back(std::move(change));
}

/// Each query is told by how it differs from the one before it, which is usually by one cell.
void Sequences::addMask(const Fed& fed, size_t group, const Run& run, Step& step) {
    const Lane& lane = lanes_.at(run.record.id);
    MaskRecord& mask = step.masks[group];
    KeyRead read{.sequence = &run - step.runs.data()};
    const auto addStray = [&](const char* kind, int64_t query, int64_t cell, int64_t node) {
        auto strays = std::ranges::find(read.strays, kind, &StrayKeys::kind);
        const auto writer = node >= 0 ? std::optional(nodes_[node].step) : std::nullopt;
        if (strays == read.strays.end()) strays = read.strays.insert(strays, {kind, query, {}, writer});
        if (strays->query == query) extend(strays->places, cell);
    };
    const Runs* before = nullptr;
    Runs slots;
    for (int64_t query = 0; query < run.record.fed; ++query) {
        const Runs& seen = fed.groups[group].seen[run.tokens[query]];
        std::vector<int64_t> added;
        std::vector<int64_t> removed;
        forEachIn(before != nullptr ? subtract(seen, *before) : seen, [&](int64_t cell) {
            const int64_t node = cellAt(group, cell).node;
            if (node < 0 || !isOn(lane, node))
                return addStray(node < 0 || lane.first > 0 ? kUnknownKey : kForeign, query, cell, node);
            const bool isOldCopy =
                nodes_[node].slot >= run.record.past && node != lane.path[nodes_[node].slot - lane.first];
            isOldCopy ? addStray(kRepeated, query, cell, node) : added.push_back(nodes_[node].slot);
        });
        forEachIn(before != nullptr ? subtract(*before, seen) : Runs(), [&](int64_t cell) {
            if (const int64_t node = cellAt(group, cell).node; node >= 0 && isOn(lane, node))
                removed.push_back(nodes_[node].slot);
        });
        slots = unite(subtract(slots, runsOfAll(std::move(removed))), runsOfAll(std::move(added)));
        mask.runs.push_back(slots);
        before = &seen;
    }
    mask.keys = std::max(mask.keys, endOf(run.record));
    if (!read.strays.empty()) mask.reads.push_back(std::move(read));
}

/// A request has ended once its last key or its state has been written over.
void Sequences::endLanes(Step& step) {
    for (auto each = lanes_.begin(); each != lanes_.end();) {
        const Lane& lane = each->second;
        const bool isLost = lane.lastPlace == kNone || lanes_.size() > kMostLanes ||
                            (cells_.empty() ? std::ranges::count(step.pool.states[0].slots, lane.lastPlace) > 0
                                            : cellAt(widest_, lane.lastPlace).node != lane.path.back());
        if (isLost && lane.lastStep != step_) step.pool.ended.push_back(each->first);
        each = isLost && lane.lastStep != step_ ? lanes_.erase(each) : std::next(each);
    }
    step.pool.released = step.pool.ended;
}

Sequences::Step Sequences::begin(const Graph& graph, const Fed& fed, int64_t number) {
    Step step;
    if (nodes_.size() > kMostNodes) {
        for (const auto& lane : lanes_) step.pool.ended.push_back(lane.first);
        const int64_t requests = requests_;
        *this = {};
        requests_ = requests;
    }
    step_ = number;
    firstNode_ = std::ssize(nodes_);
    cells_.resize(graph.groups.size());
    widest_ = graph.fullGroup();
    for (size_t group = 0; group < cells_.size(); ++group) {
        for (const int64_t cell : fed.groups[group].written) cellAt(group, cell) = {kBeingWritten};
        step.pool.keys.push_back({graph.groups[group].layers, 1});
        step.masks.push_back({.rows = 1, .queries = fed.size(), .keys = fed.size()});
    }
    statesBefore_.clear();
    if (!graph.states.empty()) {
        const StateCache& first = graph.states.front();
        if (first.sources == nullptr || first.rowBytes == 0 || fed.size() % first.sources->count() != 0)
            throw std::runtime_error("it reads its recurrent states in a way that genscope does not know");
        for (const int64_t row : first.sources->integers())
            statesBefore_.push_back(row == first.clearedRow ? Digest{} : digestOfState(graph, row));
        std::vector<int64_t>& layers = step.pool.states.emplace_back().layers;
        for (const StateCache& state : graph.states) {
            if (layers.empty() || layers.back() != state.layer) layers.push_back(state.layer);
        }
    }
    std::unordered_map<int64_t, size_t> runEndingIn;  // by node
    for (int64_t token = 0; token < fed.size(); ++token) {
        const Node node = nodeFor(graph, fed, token);
        const auto earlier = runEndingIn.extract(node.parent);
        const size_t run = runEndingIn[firstNode_ + token] = earlier ? earlier.mapped() : step.runs.size();
        (earlier ? step.runs[run] : step.runs.emplace_back()).tokens.push_back(token);
        nodes_.push_back(node);
        for (size_t group = 0; group < cells_.size(); ++group)
            cellAt(group, fed.groups[group].written[token]).node = firstNode_ + token;
    }
    for (Run& run : step.runs) place(graph, fed, run, step);
    endLanes(step);
    return step;
}

void Sequences::end(const Graph& graph, const Fed& fed, Step& step) {
    for (size_t group = 0; group < cells_.size(); ++group) {
        for (const int64_t index : fed.groups[group].written) {
            Cell& cell = cellAt(group, index);
            byContent_[cell.digest = digestOfCell(graph.groups[group], index)] = cell.node;
        }
    }
    for (PagedStates& states : step.pool.states) {
        for (size_t run = 0; run < step.runs.size(); ++run) {
            const Digest after = states.after.emplace_back(digestOfState(graph, states.slots[run]));
            byContent_[static_cast<size_t>(after)] = firstNode_ + step.runs[run].tokens.back();
        }
    }
}

}  // namespace genscope::ggml
