#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/sizes.h"

/// It shows the statement, its tensors and their sizes. Only the trace's evidence can give a cause: the exception's
/// text and the variables' names are never taken for one.
namespace genscope::rules {
namespace {

struct Failure {
    const Evidence& seen;
    const StepRecord& step;
    const StepError& error;
    const Request* request;

    std::string where() const { return error.owner + (error.owner.empty() ? "" : ".") + error.function; }
    /// Those of the statement, or else the frame's others.
    std::vector<NamedTensor> tensors() const {
        std::vector<NamedTensor> shown = error.tensors;
        if (std::ranges::any_of(shown, &NamedTensor::inStatement))
            std::erase_if(shown, [](const NamedTensor& tensor) { return !tensor.inStatement; });
        return shown;
    }
};

/// The dtype and the device are shown where the tensors differ in them.
std::string describeTensor(const NamedTensor& tensor, std::span<const NamedTensor> all) {
    std::vector<std::string> notes;
    for (const auto field : {&NamedTensor::dtype, &NamedTensor::device}) {
        if (std::ranges::count(all, tensor.*field, field) < std::ssize(all)) notes.push_back(tensor.*field);
    }
    if (tensor.extremes.size() == 2 && tensor.inStatement) {
        const auto [least, most] = std::pair(tensor.extremes[0], tensor.extremes[1]);
        notes.push_back(tensor.dtype == "bool" ? (least != most ? "some true"
                                                  : most == 0   ? "all false"
                                                                : "all true")
                        : least == most        ? fmt::format("value {}", most)
                                               : fmt::format("values {} to {}", least, most));
    }
    if (!tensor.flaw.empty()) {
        notes.emplace_back(tensor.flaw == "emptied"    ? "a whole row is -inf"
                           : tensor.flaw == "infinite" ? "holds an infinity"
                                                       : "holds a NaN");
    }
    return fmt::format("{} {}{}", tensor.name, formatShape(tensor.shape),
                       notes.empty() ? "" : fmt::format(" ({})", fmt::join(notes, ", ")));
}

std::string describeStatement(const Failure& failure) {
    constexpr size_t kLongest = 240;
    const std::string& statement = failure.error.statement;
    if (failure.error.function.empty()) return "";
    const bool isShown = !statement.empty() && !statement.starts_with("raise") && statement.size() <= kLongest;
    const std::vector<NamedTensor> tensors = failure.tensors();
    std::vector<std::string> described;
    for (const NamedTensor& tensor : tensors) described.push_back(describeTensor(tensor, tensors));
    const char* before = tensors.empty() ? "" : tensors[0].inStatement ? ", with " : ", whose tensors were ";
    return fmt::format("It was raised in {}{}{}{}.", failure.where(),
                       isShown ? " by `" + printable(statement) + "`" : "", before, fmt::join(described, ", "));
}

/// Those that the exception quotes, and then those of the statement's tensors.
std::string describeSizes(const Failure& failure) {
    constexpr size_t kMostText = 600;
    Shape sizes;
    const std::string_view text = std::string_view(failure.error.message).substr(0, kMostText);
    const auto isInWord = [](char letter) {
        return letter == '_' || std::isalpha(static_cast<unsigned char>(letter)) != 0;
    };
    constexpr const char* kDigits = "0123456789";
    for (size_t at = text.find_first_of(kDigits); at != std::string_view::npos;) {
        const size_t end = std::min(text.find_first_not_of(kDigits, at), text.size());
        const std::string_view before = text.substr(0, at);
        // An axis's number, or the 32 of float32, is no size. The x of 3x32 only parts two.
        const bool isSize = before.empty() || before.ends_with('x') ||
                            !(isInWord(before.back()) || before.ends_with('.') || before.ends_with("dimension "));
        if (isSize) sizes.push_back(parseInteger(std::string(text.substr(at, end - at))).value_or(0));
        at = text.find_first_of(kDigits, end);
    }
    for (const NamedTensor& tensor : failure.error.tensors) {
        if (tensor.inStatement) sizes.insert(sizes.end(), tensor.shape.begin(), tensor.shape.end());
    }
    const std::vector<std::string> lines = explainSizes(failure.seen, failure.request, sizes);
    return lines.empty() ? "" : fmt::format("Of these sizes, {}.", fmt::join(lines, "; "));
}

std::string describeMissing(const Failure& failure) {
    const auto& missing = failure.error.missing;
    if (!missing || missing->version.empty()) return "";
    return fmt::format("{} has no {} in the installed release of {}, version {}.{}", missing->owner, missing->name,
                       missing->library, missing->version,
                       missing->nearest.empty() ? "" : " The nearest name is " + missing->nearest[0] + ".");
}

/// Where the loop's own tensors are not finite, it matters whether the model's were.
std::string describeLastLogits(const Failure& failure) {
    const StepRecord* last = failure.seen.ledger.recent(0);
    const auto isFlawed = [](const NamedTensor& tensor) { return !tensor.flaw.empty(); };
    const auto isFinite = [](const RowRecord& row) {
        return !row.top.logits.empty() && std::isfinite(row.top.logits[0]);
    };
    if (failure.step.fed > 0 || last == nullptr || last->rowRecords.empty() ||
        std::ranges::none_of(failure.error.tensors, isFlawed) || !std::ranges::all_of(last->rowRecords, isFinite))
        return "";
    return fmt::format("The model's own logits at step {} were finite.", last->step);
}

/// A head may have more rows than its tokenizer has tokens.
std::string describeSpareId(const Failure& failure) {
    const StepRecord* last = failure.seen.ledger.recent(0);
    const auto id = last == nullptr || failure.step.fed > 0 ? std::nullopt : last->sequences[0].request;
    const Request* request = id ? failure.seen.ledger.findRequest(*id) : nullptr;
    if (request == nullptr || request->returned.empty()) return "";
    const auto hasText = [&](int64_t token) { return !failure.seen.quoter.piece(token).empty(); };
    const std::vector<int64_t>& answer = request->returned[0];
    const auto spare = std::ranges::find_if_not(answer, hasText);
    if (spare == answer.end() || std::ranges::none_of(answer, hasText)) return "";
    return fmt::format("Request {} had generated id {}, for which the tokenizer has no token, though the head has {}.",
                       *id, *spare, countOf(failure.seen.model.vocabulary, "row"));
}

std::optional<Cause> idOutOfRange(const Failure& failure) {
    const int64_t vocabulary = failure.seen.model.vocabulary;
    std::vector<int64_t> ids = failure.step.ids.values;
    if (ids.empty() && failure.request != nullptr && !failure.request->prompts.empty())
        ids = failure.request->prompts[0].ids;
    // A placeholder may lie beyond the table, since it is never looked up.
    const auto isBeyond = [&](int64_t id) {
        return id >= vocabulary && findPlaceholder(failure.seen.model.tokens, id) == nullptr;
    };
    const auto id = std::ranges::find_if(ids, isBeyond);
    if (vocabulary == 0 || failure.error.layer || !failure.step.layers.empty() || id == ids.end()) return std::nullopt;
    return Cause{
        fmt::format("The step was given id {}, but the embedding table has only {}.", *id, countOf(vocabulary, "row")),
        "If a token was added to the tokenizer, resize the model's embeddings. Otherwise use a token that the "
        "model has."};
}

/// The image's grid says how many placeholders it needs.
std::optional<Cause> placeholdersMiscounted(const Failure& failure) {
    const RequestAttachment* media = failure.request == nullptr ? nullptr : findMedia(failure.request->attachments);
    if (media == nullptr || !media->places || failure.step.fed > 0 || failure.seen.model.tokens.placeholders.empty())
        return std::nullopt;
    const int64_t places = countPlaceholders(*failure.request, failure.seen.model, media->kind);
    if (places == *media->places) return std::nullopt;
    return Cause{
        fmt::format("The prompt has {}, but {} makes {} of features.", countOf(places, media->kind + " placeholder"),
                    media->name, countOf(*media->places, "row")),
        "Make the ids and the features together with the processor, and truncate only the text."};
}

std::optional<Cause> fedNothing(const Failure& failure) {
    const auto isEmpty = [](const auto& tensor) { return checkedCount(tensor.shape) == 0; };
    if (failure.step.fed > 0 ||
        (std::ranges::none_of(failure.step.inputs, isEmpty) && std::ranges::none_of(failure.tensors(), isEmpty)))
        return std::nullopt;
    const Prompt* prompt =
        failure.request == nullptr || failure.request->prompts.empty() ? nullptr : failure.request->prompts.data();
    const StepRecord* last = failure.seen.ledger.recent(0);
    // Before the decoder is reached, only the step that filled the cache tells its length.
    const bool isCached = prompt != nullptr && last != nullptr && !failure.error.layer &&
                          last->past + last->fed >= std::ssize(prompt->ids);
    if (const int64_t past = isCached ? last->past + last->fed : failure.step.past; past > 0) {
        return Cause{fmt::format("The step was given no token, because the cache already holds {}, which is all of the "
                                 "input or more.",
                                 countOf(past, "position")),
                     "Crop the cache so that the last token is left to feed, or pass the whole conversation."};
    }
    if (prompt == nullptr || prompt->digests.empty()) return std::nullopt;
    return Cause{
        fmt::format("The step was given empty ids, and the prompt's {} of input embeddings were not passed on.",
                    countOf(std::ssize(prompt->ids), "row")),
        "Feed the embeddings whenever the cache is empty, and not only when there is no cache."};
}

/// The statement looks the step's last position up in a tensor that ends just before it.
std::optional<Cause> outgrewTensor(const Failure& failure) {
    if (failure.seen.sequences().empty()) return std::nullopt;
    const std::vector<NamedTensor> tensors = failure.tensors();
    const int64_t past = failure.seen.sequences()[0].past;
    const int64_t last = past + failure.step.fed - 1;
    const auto indexes = [&](const NamedTensor& each) {
        return each.inStatement && each.extremes == Shape{past, last};
    };
    const auto endsBefore = [&](int64_t size) { return size > 1 && Range{past, last + 1}.contains(size); };
    if (past == 0 || std::ranges::none_of(tensors, indexes)) return std::nullopt;
    for (const NamedTensor& tensor : tensors) {
        const auto size = std::ranges::find_if(tensor.shape, endsBefore);
        if (indexes(tensor) || size == tensor.shape.end()) continue;
        return Cause{fmt::format("The sequence has reached position {}, and {} has room for only {}.", last,
                                 tensor.name, countOf(*size, "position")),
                     "Allocate it for the prompt and all the new tokens, or stop sooner."};
    }
    return std::nullopt;
}

std::optional<Cause> reusedObject(const Failure& failure) {
    const std::string first = failure.request == nullptr ? "" : firstUserOf(*failure.request, failure.error.owner);
    if (first.empty()) return std::nullopt;
    return Cause{fmt::format("This {} is reused from request {}, so it starts with any state that request left in it.",
                             failure.error.owner, first),
                 "Make a new one for each call."};
}

Outcome judgeStepFailed(const Evidence& seen) {
    const StepRecord& step = seen.step;
    if (!step.failed || (step.error && step.error->isStop)) return {};
    const StepError error = step.error.value_or(StepError{"the trace gives no reason"});
    const auto id = step.sequences[0].request;
    const Failure failure{seen, step, error, id ? seen.ledger.findRequest(*id) : nullptr};
    const std::string place = error.layer     ? fmt::format(" in layer {}", *error.layer)
                              : step.fed == 0 ? " outside the model"
                                              : "";
    Observation observation{.facts = fmt::format("Step {} failed{}: {}", step.step, place, error.message),
                            .layer = error.layer,
                            .isWhereThrown = true};
    // The engine's own errors say all that there is to say.
    if (error.function.empty()) return observation;
    if (!error.message.ends_with('.')) observation.facts += '.';
    for (const auto describe :
         {describeStatement, describeMissing, describeSizes, describeLastLogits, describeSpareId}) {
        if (const std::string more = describe(failure); !more.empty()) observation.facts += " " + more;
    }
    for (const auto explain : {reusedObject, placeholdersMiscounted, fedNothing, idOutOfRange, outgrewTensor}) {
        if (auto found = explain(failure)) {
            observation.cause = std::move(found->cause);
            observation.fix = std::move(found->fix);
            break;
        }
    }
    return observation;
}

}  // namespace

Rule stepFailed() {
    return {.name = "step-failed",
            .holdsWhen = "the step did not throw",
            .view = RuleView::Placement,
            .causes = {"*"},
            .check = judgeStepFailed};
}

}  // namespace genscope::rules
