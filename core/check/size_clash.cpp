#include <algorithm>
#include <array>
#include <ranges>

#include "core/base/strings.h"
#include "core/check/failure.h"

namespace genscope {
namespace {

/// "2, -1, 8"
Shape numbersIn(const std::string& text) {
    Shape numbers;
    for (const auto part : std::views::split(text, std::string_view(", ")))
        numbers.push_back(parseInteger(std::string(part.begin(), part.end())).value_or(0));
    return numbers;
}

/// What a size stands for in this step.
struct Size {
    enum class Of : std::uint8_t { Unknown, Fed, Whole, Past, Rows, Prompts, Twice, Limit, Heads, Width };
    int64_t value = 0;
    Of of = Of::Unknown;
    std::string meaning;
    const NamedTensor* tensor = nullptr;

    bool countsRows() const { return of == Of::Rows || of == Of::Prompts || of == Of::Twice; }
};

std::vector<Size> knownSizes(const Failure& failure) {
    using enum Size::Of;
    const auto& [seen, step, error, request, head] = failure;
    std::vector<Size> sizes;
    const int64_t past = seen.sequences().empty() ? step.past : std::max(step.past, seen.sequences()[0].past);
    if (step.fed > 0)
        sizes = {{step.fed, Fed, "the positions fed"},
                 {past + step.fed, Whole, "the cache's length plus the positions fed"}};
    if (past > 0) sizes.push_back({past, Past, "the cache's length"});
    if (step.rows > 1) sizes.push_back({step.rows, Rows, "the rows of this batch"});
    if (const StepRecord* last = seen.ledger.recent(0)) {
        if (last->rows != step.rows && step.fed > 0) {
            sizes.push_back({step.rows, Rows, "the rows of this batch"});
            sizes.push_back({last->rows, Rows, fmt::format("the rows of step {}", last->step)});
        }
        sizes.push_back({last->past + last->fed, Past, fmt::format("the length after step {}", last->step)});
    }
    if (request != nullptr && !request->inferred && !request->prompts.empty() &&
        std::ssize(request->prompts) < step.rows)
        sizes.push_back({std::ssize(request->prompts), Prompts,
                         "the request's rows, before they were repeated for beams or samples"});
    if (request != nullptr && !request->inferred && Range{1, step.rows}.contains(std::ssize(request->prompts)))
        sizes.push_back({step.rows * step.rows / std::ssize(request->prompts), Twice,
                         "those rows repeated for beams or samples once more"});
    if (request != nullptr && !request->prompts.empty())
        sizes.push_back({std::ssize(request->prompts[0].ids), Past, "the prompt's length"});
    if (seen.model.context) sizes.push_back({*seen.model.context, Limit, "the model's context"});
    for (const LayerInfo& layer :
         std::span(seen.model.layers).subspan(error.layer.value_or(0)).first(seen.model.layers.empty() ? 0 : 1)) {
        if (layer.window) sizes.push_back({*layer.window, Limit, "the sliding window"});
        for (const ModuleInfo& block : layer.blocks) {
            for (const auto& [name, value] : block.sizes)
                sizes.push_back({value, name == "head_dim" ? Width : Heads,
                                 name == "kv_heads" ? "the KV heads"
                                 : name == "heads"  ? "the query heads"
                                                    : "a head's width"});
        }
    }
    sizes.push_back({seen.model.width, Width, "the model's width"});
    sizes.push_back({seen.model.vocabulary, Width, "the vocabulary"});
    return sizes;
}

/// The two sizes that torch's message sets against each other, with the axis if it says.
std::optional<std::array<int64_t, 3>> sizesIn(const Failure& failure) {
    for (const char* pattern :
         {R"(tensor a \((\d+)\) must match the size of tensor b \((\d+)\) at non-singleton dimension (\d+))",
          R"(size of the tensor \((\d+)\) must match the existing size \((\d+)\) at non-singleton dimension (\d+))",
          R"(Expected size (\d+) but got size (\d+)())", R"(\(\d+x(\d+) and (\d+)x\d+\)())",
          R"(indices \((\d+)\) should be equal to source.size\(dim\) \((\d+)\)())"}) {
        if (const auto match = failure.find(pattern); !match.empty())
            return std::array{parseInteger(match.str(1)).value_or(0), parseInteger(match.str(2)).value_or(0),
                              parseInteger(match.str(3)).value_or(-1)};
    }
    // Any other message with two shapes: the last axis on which they differ.
    const auto match = failure.find(R"([\[(](\d+(?:, \d+)+)[\])].*[\[(](\d+(?:, \d+)+)[\])])");
    const Shape first = match.empty() ? Shape() : numbersIn(match.str(1));
    const Shape second = match.empty() ? Shape() : numbersIn(match.str(2));
    const auto [a, b] = std::mismatch(first.rbegin(), first.rend(), second.rbegin(), second.rend());
    if (a != first.rend() && b != second.rend()) return std::array<int64_t, 3>{*a, *b, first.rend() - a - 1};
    // Or with just two numbers.
    const auto pair = failure.find(R"(^\D*\b(\d+)\b\D+\b(\d+)\b\D*$)");
    if (pair.empty() || pair.str(1) == pair.str(2)) return std::nullopt;
    return std::array<int64_t, 3>{parseInteger(pair.str(1)).value_or(0), parseInteger(pair.str(2)).value_or(0), -1};
}

Size identify(const Failure& failure, int64_t value, int64_t other, int64_t axis) {
    const std::vector<Size> known = knownSizes(failure);
    const auto rank = [&](const Size& size) {
        const bool suitsAxis = (axis == 0) == size.countsRows();
        return size.value != value ? 2 : suitsAxis || axis < 0 ? 0 : 1;
    };
    Size size = std::ranges::min(known, {}, rank);
    // Where it could stand for several things, a pair that belongs together decides.
    const auto rowsOf = [&](int64_t count) {
        return std::ranges::find_if(known, [&](const Size& each) { return each.countsRows() && each.value == count; });
    };
    if (axis <= 0 && rowsOf(value) != known.end() && rowsOf(other) != known.end()) size = *rowsOf(value);
    if (size.value != value) size = {value};
    for (const NamedTensor& tensor : failure.error.tensors) {
        const bool isOnAxis = Range{0, std::ssize(tensor.shape)}.contains(axis) && tensor.shape[axis] == value;
        const bool hasIt =
            isOnAxis || (std::ranges::count(tensor.shape, value) > 0 && std::ranges::count(tensor.shape, other) == 0);
        if (hasIt && size.tensor == nullptr) size.tensor = &tensor;
    }
    return size;
}

const char* causeOf(const Size& a, const Size& b, int64_t axis) {
    using enum Size::Of;
    const auto named = [&](const char* pattern) -> const Size* {
        for (const Size* size : {&b, &a}) {
            if (size->tensor != nullptr && isNamed(*size->tensor, pattern)) return size;
        }
        return nullptr;
    };
    const auto either = [&](Size::Of of) { return a.of == of || b.of == of; };
    if (either(Twice) && either(Rows))
        return "It was repeated by the caller, and again by generate. Pass one entry for each prompt";
    if (either(Prompts) && either(Rows))
        return "Something that has one entry for each prompt was not repeated with the ids. Expand it for each beam "
               "too";
    if (axis == 0 || (a.of == Rows && b.of == Rows))
        return "One of them was made for another batch size. Expand or select its rows along with the input's, or make "
               "it anew";
    if (a.of == Heads && b.of == Heads)
        return "The KV heads are not repeated for their groups of query heads. Repeat them after the cache";
    if (const Size* mask = named("mask|bias|alibi|tril")) {
        return mask->of == Limit ? "The sequence has outgrown the mask, which was made for a fixed length. Cut the "
                                   "keys to it, or make it longer"
               : mask->of == Fed ? "The mask covers only what is fed, and not the cached keys. Build it for both"
                                 : "The mask was built for another length than the keys. Build it from the cache's "
                                   "length and the input's";
    }
    if (const Size* table = named("cos|sin|freq|rope|pos|^pe$|\\.pe$")) {
        return table->of == Whole || table->of == Past ? "The position encoding covers the whole sequence, and not "
                                                         "just what is fed. Cut it to those positions"
               : table->value < (table == &a ? b : a).value
                   ? "The table of positions ends before the sequence does. Make it longer, or stop sooner"
                   : "The position encoding is not cut to what is fed. Index it with this step's positions";
    }
    if (either(Limit)) return "The sequence has outgrown that limit. Cut it, or make the buffer longer";
    if (named("cache|past") != nullptr && either(Fed))
        return "What is fed does not fit the slots of the cache that it is written to. Write as many as are fed, "
               "within its length";
    if (either(Fed) && (either(Whole) || either(Past)))
        return "One of them is not cut to what this step feeds. Cut it to its last positions";
    return "";
}

std::string sizesDisagree(const Failure& failure) {
    const auto sizes = sizesIn(failure);
    if (!sizes) return "";
    const auto [first, second, axis] = *sizes;
    const Size a = identify(failure, first, second, axis);
    const Size b = identify(failure, second, first, axis);
    std::vector<std::string> origins;
    for (const Size& size : {a, b}) {
        if (size.meaning.empty() && size.tensor == nullptr) continue;
        origins.push_back(fmt::format("{}{}{}", size.value,
                                      size.tensor != nullptr ? ", in " + describe(*size.tensor) + "," : "",
                                      size.meaning.empty() ? " is no size of this step" : " is " + size.meaning));
    }
    const std::string_view cause = causeOf(a, b, axis);
    return origins.empty() ? "" : fmt::format("{}{}{}", fmt::join(origins, "; "), cause.empty() ? "" : ". ", cause);
}

/// A view whose sizes do not multiply to the tensor's.
std::string cannotReshape(const Failure& failure) {
    const auto match = failure.find(R"(shape '\[([-\d, ]+)\]' is invalid for input of size (\d+))");
    const int64_t count = match.empty() ? 0 : parseInteger(match.str(2)).value_or(0);
    if (count == 0) return "";
    const Shape wanted = numbersIn(match.str(1));
    const auto tensor = std::ranges::find_if(failure.error.tensors, [&](const NamedTensor& each) {
        return each.inStatement && checkedCount(each.shape) == count;
    });
    const std::string name = tensor == failure.error.tensors.end() ? "the tensor" : describe(*tensor);
    // One size may be wrong, and the others right.
    const int64_t product = checkedCount(wanted).value_or(0);
    for (int64_t axis = 0; axis < std::ssize(wanted) && product > 0; ++axis) {
        const int64_t others = product / wanted[axis];
        const Size asked = identify(failure, wanted[axis], count / others, axis);
        const Size held = identify(failure, count / others, wanted[axis], axis);
        if (count % others != 0 || asked.meaning.empty() || held.meaning.empty()) continue;
        const std::string_view cause = causeOf(held, asked, axis);
        if (!cause.empty())
            return fmt::format("The view takes {}, {}, where {} has {}, {}. {}", asked.value, asked.meaning, name,
                               held.value, held.meaning, cause);
    }
    return fmt::format(
        "The sizes of that view do not fit {}. They were probably read from the wrong axes, as for another layout. "
        "Take them from the tensor itself",
        name);
}

}  // namespace

std::string explainSizes(const Failure& failure) {
    const std::string view = cannotReshape(failure);
    return view.empty() ? sizesDisagree(failure) : view;
}

}  // namespace genscope
