#include "core/check/exceptions.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/base/strings.h"
#include "core/check/failure.h"

namespace genscope {
namespace {

/// The rows of features that the placeholders must take.
std::optional<int64_t> featureCount(const Failure& failure, const RequestAttachment& media) {
    for (const NamedTensor& tensor : failure.error.tensors) {
        const bool isWide =
            tensor.shape.size() > 1 && tensor.shape.back() == failure.seen.model.width && tensor.shape.back() > 0;
        if (isWide && isNamed(tensor, "feature|(image|video|audio|vision)_(embeds|hidden)"))
            return checkedCount(tensor.shape).value_or(0) / tensor.shape.back();
    }
    return media.places;
}

std::string countsDisagree(const Failure& failure) {
    const RequestAttachment* media = failure.request == nullptr ? nullptr : findMedia(failure.request->attachments);
    const auto features = media != nullptr && failure.step.fed == 0 ? featureCount(failure, *media) : std::nullopt;
    if (!features || failure.seen.model.tokens.placeholders.empty()) return "";
    int64_t places = 0;
    for (const Prompt& prompt : failure.request->prompts) {
        places += std::ranges::count_if(prompt.ids, [&](int64_t id) {
            const Placeholder* placeholder = findPlaceholder(failure.seen.model.tokens, id);
            return placeholder != nullptr && placeholder->kind == media->kind;
        });
    }
    const std::string has =
        fmt::format("The prompt has {}, and {} makes {} of features", countOf(places, media->kind + " placeholder"),
                    media->name, countOf(*features, "row"));
    if (places == *features) {
        return (failure.request->step == failure.step.step && failure.request->inferred) ||
                       !failure.says("match|shape|size")
                   ? ""
                   : has +
                         ", but a step that feeds none of them was given the features again. Pass them only with "
                         "the step that feeds their placeholders";
    }
    const char* cause =
        places == 0 && !failure.request->prompts.empty() && failure.request->prompts[0].ids.size() == 1
            ? "A decode step was given the features again. Pass them only with the step that feeds their placeholders"
        : places == 0        ? "Mark its place in the text, and make the ids with the processor"
        : places > *features ? "There are placeholders for more than was passed. Pass one for each mark in the text"
        : *features % places == 0 && *features / places > 3
            ? "The placeholders were probably never expanded. Make the ids with the processor, and not the tokenizer"
            : "Some placeholders were probably cut off when the prompt was truncated. Cut only its text";
    return fmt::format("{}. {}", has, cause);
}

/// Whether older releases had it. Any other missing name may as well be a typo.
bool wasRemoved(const MissingName& missing) {
    constexpr std::array<std::string_view, 10> kOfCaches{
        "seen_tokens", "_seen_tokens",      "get_max_length",  "get_usable_length", "key_cache",
        "value_cache", "from_legacy_cache", "to_legacy_cache", "batch_split",       "from_batch_splits"};
    return missing.library == "transformers" && missing.owner.ends_with("Cache") &&
           std::ranges::count(kOfCaches, missing.name) > 0;
}

std::string otherRelease(const Failure& failure) {
    const auto& missing = failure.error.missing;
    const std::string where = failure.where();
    if (missing && wasRemoved(*missing)) {
        return fmt::format(
            "{} was written for another release of {}: {} has been removed from {} by {}. Port it "
            "(get_seq_length() gives a cache's length, and layers its tensors), or pin the release that it was "
            "written for",
            where, missing->library, missing->name, missing->owner, missing->version);
    }
    if (missing && !missing->version.empty()) {
        return fmt::format("{} asks for {}, which {} does not have in {} {}{}", where, missing->name, missing->owner,
                           missing->library, missing->version,
                           missing->nearest.empty() ? "" : ". The nearest name is " + missing->nearest[0]);
    }
    if (failure.says("'(tuple|list)' object has no attribute '(get_seq_length|get_mask_sizes|update|layers|is_\\w+)'"))
        return "A legacy cache of tuples was passed where this release needs a Cache object. Put its tensors into a "
               "DynamicCache";
    if (failure.says("'\\w*Cache' object (is not subscriptable|does not support item|has no len)")) {
        return fmt::format(
            "{} was written for the legacy cache of tuples, and this release passes a Cache object. Use "
            "get_seq_length() and its layers, or pin the older release",
            where);
    }
    if (const auto match = failure.find("([\\w.]+)\\(\\) got an unexpected keyword argument '(\\w+)'");
        !match.empty()) {
        return fmt::format(
            "The caller passes {1}, and {0} does not take it. Accept it there, or **kwargs, or leave it out of the "
            "call",
            match.str(1), match.str(2));
    }
    const bool readsCache = std::regex_search(failure.error.statement.substr(0, 600), std::regex("past|cache"));
    if (readsCache && failure.says("'NoneType' object") && failure.step.past == 0) {
        return fmt::format(
            "{} takes a cache that exists for one that is filled, and reads a tensor that the empty cache "
            "does not have yet. Test its length, and not whether it is None",
            where);
    }
    return "";
}

std::string outOfRange(const Failure& failure) {
    if (!failure.says("index out of range|out of bounds|out of range")) return "";
    const ModelInfo& model = failure.seen.model;
    std::vector<int64_t> ids = failure.step.ids.values;
    if (ids.empty() && failure.request != nullptr && !failure.request->prompts.empty())
        ids = failure.request->prompts[0].ids;
    for (const int64_t id : ids) {
        if (id >= model.vocabulary && model.vocabulary > 0) {
            return fmt::format(
                "It fed id {}, but the embedding table has only {}. A token was probably added to the "
                "tokenizer, such as a pad token, and the vocabulary not resized. Call "
                "resize_token_embeddings, or use a token that the model has",
                id, countOf(model.vocabulary, "row"));
        }
    }
    for (const NamedTensor& tensor : failure.error.tensors) {
        if (!tensor.inStatement || tensor.extremes.empty() || tensor.dtype == "bool") continue;
        const bool isPosition = isNamed(tensor, "pos");
        if (tensor.extremes[0] < 0) {
            return fmt::format("{} holds {}, which is no row of a table. {}", tensor.name, tensor.extremes[0],
                               isPosition ? "Padding's positions were probably left negative. Clamp them to 0"
                                          : "It is probably a mark for a label, an image or padding that was left "
                                            "among the ids. Replace it first");
        }
        if (isPosition && tensor.extremes[1] >= failure.step.fed - 1) {
            return fmt::format(
                "{} reaches position {}, past the end of the table that it indexes: the sequence is longer "
                "than the context or the cache was made for. Make that longer, or stop sooner",
                tensor.name, tensor.extremes[1]);
        }
    }
    return "";
}

std::string nothingToDraw(const Failure& failure) {
    const StepRecord* last = failure.seen.ledger.recent(0);
    if (!failure.says("probability tensor|invalid multinomial") || last == nullptr || last->rowRecords.empty())
        return "";
    const auto isFinite = [](const TopK& top) { return top.logits.empty() || std::isfinite(top.logits[0]); };
    for (const RowRecord& row : last->rowRecords) {
        // Other rules have the cause of these.
        if (!isFinite(row.top) || (!row.processed.logits.empty() && row.processed.logits[0] == -HUGE_VALF)) return "";
    }
    for (const NamedTensor& tensor : failure.error.tensors) {
        const bool bansAll = tensor.inStatement && tensor.dtype == "bool" && !tensor.extremes.empty() &&
                             tensor.extremes[0] == tensor.extremes[1];
        if (bansAll || tensor.flaw == "emptied")
            return fmt::format(
                "The model's logits are finite, but {} rules out every token. Let the filter always keep the best one",
                tensor.name);
        if (tensor.flaw == "infinite")
            return fmt::format(
                "The model's logits are finite, but their scaling has made {} overflow, probably by a temperature near "
                "0, for which greedy decoding is the way",
                tensor.name);
    }
    if (std::regex_search(failure.error.statement.substr(0, 600), std::regex(R"(/=? *[\w.]*temp)")))
        return "The model's logits are finite, and are divided by a temperature that is probably 0. Decode greedily in "
               "that case";
    return "The model's logits are finite, so the fault lies in what the loop does with them before it samples";
}

/// Two tensors of the statement that differ in their type, or in their device.
std::string kindsDisagree(const Failure& failure) {
    const bool isDevice = failure.says("device");
    if (!isDevice && !failure.says("dtype|scalar type|ScalarType| type")) return "";
    const auto kindOf = [&](const NamedTensor& tensor) { return isDevice ? tensor.device : tensor.dtype; };
    const NamedTensor* first = nullptr;
    for (const NamedTensor& tensor : failure.error.tensors) {
        if (!tensor.inStatement || (!isDevice && tensor.dtype.find("float") == std::string::npos)) continue;
        first = first != nullptr ? first : &tensor;
        if (kindOf(tensor) == kindOf(*first)) continue;
        const bool isCache = isNamed(tensor, "cache|past|state$") || isNamed(*first, "cache|past|state$");
        return fmt::format(
            "{} is {}, and {} is {}. {}", first->name, kindOf(*first), tensor.name, kindOf(tensor),
            isCache    ? "The cache was made unlike what is written to it. Make it from the first keys that reach it"
            : isDevice ? "One was made without a device. Move it to the other's"
                       : "One was made in another dtype than the model computes in. Convert it");
    }
    return "";
}

std::string fedNothing(const Failure& failure) {
    if (!failure.says("0 elements|size 0|, 0[,\\]]") || failure.step.fed > 0) return "";
    const Prompt* prompt =
        failure.request == nullptr || failure.request->prompts.empty() ? nullptr : failure.request->prompts.data();
    const StepRecord* last = failure.seen.ledger.recent(0);
    // Before the decoder is reached, only the step that filled the cache tells its length.
    const bool isCached = prompt != nullptr && last != nullptr && !failure.error.layer &&
                          last->past + last->fed >= std::ssize(prompt->ids);
    if (const int64_t past = isCached ? last->past + last->fed : failure.step.past; past > 0) {
        return fmt::format(
            "The step was given no token: the cache already holds {}, which is all of the input or more. Crop "
            "it to leave the last token, or pass the whole conversation",
            countOf(past, "position"));
    }
    if (prompt == nullptr || prompt->digests.empty()) return "";
    return fmt::format(
        "The step was given empty ids, and the prompt's {} of inputs_embeds were not passed on. Feed them whenever the "
        "cache is empty, and not only when it is None",
        countOf(std::ssize(prompt->ids), "row"));
}

std::string keptState(const Failure& failure) {
    if (failure.request == nullptr) return "";
    const auto reused = failure.request->settings.find("reused " + failure.error.owner);
    if (reused == failure.request->settings.end()) return "";
    return fmt::format(
        "It was thrown by {}, a processor or criterion that is reused from request {}, and probably keeps that one's "
        "state. Make a new one for each call",
        failure.error.owner, reused->second);
}

/// What is known where no cause is.
std::string whereThrown(const Failure& failure) {
    constexpr size_t kLongest = 160;
    if (failure.error.statement.empty() || failure.error.statement.starts_with("raise") ||
        failure.error.statement.size() > kLongest)
        return "";
    std::vector<std::string> tensors;
    for (const NamedTensor& tensor : failure.error.tensors) {
        if (tensor.inStatement) tensors.push_back(describe(tensor));
    }
    return fmt::format("It was thrown in {}, by `{}`{}{}", failure.where(), printable(failure.error.statement),
                       tensors.empty() ? "" : ", with ", fmt::join(tensors, ", "));
}

/// A head may have more rows than its tokenizer has tokens.
std::string noText(const Failure& failure) {
    const StepRecord* last = failure.seen.ledger.recent(0);
    const auto id = last == nullptr || failure.step.fed > 0 ? std::nullopt : last->sequences[0].request;
    const Request* request = id ? failure.seen.ledger.findRequest(*id) : nullptr;
    if (request == nullptr || request->returned.empty() || !failure.says("NoneType|KeyError|piece id")) return "";
    const auto hasText = [&](int64_t token) { return !failure.seen.quoter.piece(token).empty(); };
    const std::vector<int64_t>& answer = request->returned[0];
    const auto spare = std::ranges::find_if_not(answer, hasText);
    if (spare == answer.end() || std::ranges::none_of(answer, hasText)) return "";
    return fmt::format(
        "Request {} generated id {}, for which the tokenizer has no token: the head has {} rows, which is more. "
        "Suppress the spare ids",
        *id, *spare, failure.seen.model.vocabulary);
}

/// A tensor is indexed or unpacked as if it had more axes, or were a tuple.
std::string otherLayout(const Failure& failure) {
    if (!failure.says("tuple index out of range|values to unpack|Dimension out of range|too many indices")) return "";
    const auto tensor = std::ranges::find(failure.error.tensors, true, &NamedTensor::inStatement);
    if (tensor == failure.error.tensors.end()) return "";
    return fmt::format(
        "{} is one tensor of {} axes, and the code expects another layout. {}", describe(*tensor), tensor->shape.size(),
        isNamed(*tensor, "cache|past")
            ? "This model does not keep its cache as pairs of keys and values of four axes. Read it in the model's own "
              "format"
            : "An axis was probably dropped or added on the way, such as the batch's. Keep each, even of size 1");
}

}  // namespace

std::string explainException(const Evidence& seen) {
    const auto request = seen.step.sequences[0].request;
    const Failure failure{seen, seen.step, seen.step.error.value(),
                          request ? seen.ledger.findRequest(*request) : nullptr};
    if (failure.error.function.empty()) return "";
    for (const auto explain : {otherRelease, keptState, noText, countsDisagree, fedNothing, otherLayout, outOfRange,
                               nothingToDraw, kindsDisagree, explainSizes}) {
        if (std::string cause = explain(failure); !cause.empty()) return cause;
    }
    return whereThrown(failure);
}

}  // namespace genscope
