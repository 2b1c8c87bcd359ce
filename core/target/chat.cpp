#include "core/target/chat.h"

#include <algorithm>

#include "core/base/log.h"
#include "core/target/python.h"

namespace genscope {
namespace {

bool hasRole(const Segment& segment) {
    return !segment.role.empty();
}

bool isText(const Segment& segment) {
    return segment.kind == Segment::Kind::Text;
}

/// The role of the nearest block on that side, if only embeddings lie between.
std::string roleBeside(std::span<const Segment* const> blocks, int64_t index, int side) {
    for (int64_t at = index + side; at >= 0 && at < std::ssize(blocks); at += side) {
        const Segment& other = *blocks[at];
        if (other.row != blocks[index]->row) break;
        if (hasRole(other) || other.kind != Segment::Kind::Embeddings) return other.role;
    }
    return "";
}

/// With their roles filled in, and one segment for each run of a turn's texts, since a token may span two of them.
std::vector<Segment> gatherTurns(std::vector<Segment> inputs) {
    std::vector<const Segment*> blocks(inputs.size());
    std::ranges::transform(inputs, blocks.begin(), [](const Segment& segment) { return &segment; });
    const std::vector<std::string> roles = rolesOf(blocks);
    std::vector<Segment> gathered;
    for (size_t index = 0; index < inputs.size(); ++index) {
        Segment& segment = inputs[index];
        segment.role = roles[index];
        Segment* last = gathered.empty() ? nullptr : &gathered.back();
        if (last != nullptr && hasRole(segment) && last->role == segment.role && last->row == segment.row &&
            isText(*last) && isText(segment)) {
            last->text += segment.text;
        } else {
            gathered.push_back(std::move(segment));
        }
    }
    return gathered;
}

Json partOf(const Segment& segment) {
    return {{"role", segment.role},
            {"text", isText(segment) ? Json(segment.text) : Json()},
            {"ids", segment.kind == Segment::Kind::Embeddings ? Json() : Json(segment.ids)}};
}

}  // namespace

std::vector<std::string> rolesOf(std::span<const Segment* const> blocks) {
    std::vector<std::string> roles;
    for (int64_t index = 0; index < std::ssize(blocks); ++index) {
        const Segment& block = *blocks[index];
        std::string role = block.role;
        if (role.empty() && block.kind == Segment::Kind::Embeddings) {
            const std::string before = roleBeside(blocks, index, -1);
            const std::string after = roleBeside(blocks, index, 1);
            role = before == role::kUser || (after.empty() && !before.empty()) ? role::kUser : after;
        }
        const auto isLaterTurn = [&](const Segment* later) { return later->row == block.row && hasRole(*later); };
        if (role.empty() && index > 0 && blocks[index - 1]->row == block.row &&
            std::ranges::any_of(blocks.subspan(index), isLaterTurn))
            role = roles.back();
        roles.push_back(std::move(role));
    }
    return roles;
}

bool needsTemplate(std::span<const Segment> inputs) {
    const auto isRendered = [](const Segment& each) { return hasRole(each) && isText(each) && !each.ids.empty(); };
    return std::ranges::any_of(inputs, hasRole) && std::ranges::none_of(inputs, isRendered);
}

std::vector<Segment> historyOf(const TraceReader& trace, int64_t lastStep) {
    std::vector<PlacedSegment> given = trace.segments({0, lastStep + 1});
    auto next = given.begin();
    std::vector<Segment> history;
    std::map<int64_t, size_t> replies;  // by row, the segment that takes its new tokens
    for (const StepOutline& step : trace.steps().upTo(lastStep + 1)) {
        for (; next != given.end() && next->step <= step.step; ++next) {
            replies.erase(next->segment.row);
            history.push_back(std::move(next->segment));
        }
        for (int64_t row = 0; row < std::ssize(step.chosen); ++row) {
            // A reply without a token still parts the turn before it from the next.
            if (replies.try_emplace(row, history.size()).second) history.push_back({.row = row});
            if (step.chosen[row] != kNoToken) history[replies[row]].ids.push_back(step.chosen[row]);
        }
    }
    return history;
}

Path tokenizerFolderOf(Host& host, const Path& model) {
    return host.folderWith(model, "tokenizer_config.json");
}

std::vector<Segment> ChatTemplate::apply(std::vector<Segment> inputs, std::span<const Segment> history,
                                         const Progress& progress) {
    if (!needsTemplate(inputs)) return inputs;
    const std::vector<Segment> blocks = gatherTurns(std::move(inputs));
    std::vector<Segment> fed;
    for (auto block = blocks.begin(); block != blocks.end();) {
        if (!hasRole(*block)) {
            fed.push_back(*block++);
            continue;
        }
        const int64_t row = block->row;
        std::vector<const Segment*> earlier;
        for (const auto segments : {history, std::span<const Segment>(fed)}) {
            for (const Segment& segment : segments) {
                if (segment.row == row && (hasRole(segment) || !earlier.empty())) earlier.push_back(&segment);
            }
        }
        const auto end =
            std::find_if(block, blocks.end(), [&](const Segment& each) { return each.row != row || !hasRole(each); });
        std::ranges::move(render({block, end}, earlier, progress), std::back_inserter(fed));
        block = end;
    }
    return fed;
}

std::vector<Segment> ChatTemplate::render(std::span<const Segment> turns, std::span<const Segment* const> earlier,
                                          const Progress& progress) {
    Message question{{{"do", "render"}, {"trusts_code", trustsCode_}, {"earlier", Json::array()}}};
    question.fields["folder"] = question.put(folder_);
    for (const Segment* segment : earlier) question.fields["earlier"].push_back(partOf(*segment));
    for (const Segment& segment : turns) question.fields["parts"].push_back(partOf(segment));
    const Json answer = child().ask(question, progress).fields;
    if (answer.at("rewrites")) {
        log::warn(
            "the chat template would now format the earlier turns differently. They stay as they were fed, and only "
            "what follows the last reply is added");
    }
    const Segment markup{.kind = Segment::Kind::Text, .row = turns.front().row, .role = role::kTemplate};
    std::vector<Segment> segments;
    for (const Json& piece : answer.at("pieces")) {
        Segment& segment = segments.emplace_back(piece.at("part").is_null() ? markup : turns[piece.at("part")]);
        if (isText(segment)) piece.at("ids").get_to(segment.ids);
        if (segment.role == role::kTemplate) segment.text = piece.at("text");
    }
    return segments;
}

Child& ChatTemplate::child() {
    try {
        if (!child_ || !child_->isAlive())
            child_ = startPython(*host_, findPython(*host_, python_, {"transformers", "jinja2"}), "chat");
    } catch (const InputError& error) {
        throw InputError(error.subject(), error.cause() + ". Chat needs it to apply the model's template");
    }
    return *child_;
}

}  // namespace genscope
