#include "core/engine/text/tokenizer.h"

#include <nlohmann/json.hpp>

#include "core/base/strings.h"
#include "core/engine/text/added_tokens.h"
#include "core/engine/text/auto_tokenizer.h"
#include "core/engine/text/bpe.h"
#include "core/engine/text/pattern.h"
#include "core/engine/text/stages.h"

namespace genscope {

struct Tokenizer::Pipeline {
    explicit Pipeline(const Json& spec)
        : normalize(text::makeNormalizer(spec.value("normalizer", Json()))),
          splitWords(text::makePreTokenizer(spec.value("pre_tokenizer", Json()))),
          model(spec.at("model")),
          decoder(text::makeDecoder(spec.value("decoder", Json()))) {
        const bool splitsSpecial = spec.value("split_special_tokens", false);
        for (const Json& token : spec.value("added_tokens", Json::array()))
            addToken(token, splitsSpecial && token.value("special", false));
        addPostProcessor(spec.value("post_processor", Json()));
    }

    void addToken(const Json& spec, bool staysText) {
        const bool normalized = spec.value("normalized", false);
        const std::string content = normalized ? normalize(spec.at("content")) : spec.at("content").get<std::string>();
        const int64_t id = spec.at("id").get<std::uint32_t>();
        (normalized ? inNormalizedText : inRawText)
            .add({id, content, spec.value("single_word", false), spec.value("lstrip", false),
                  spec.value("rstrip", false), staysText});
        added[id] = content;
    }

    void addPostProcessor(const Json& spec) {
        if (spec.is_null()) return;
        const std::string type = spec.at("type");
        if (type == "Sequence") {
            for (const Json& each : spec.at("processors")) addPostProcessor(each);
        } else if (type == "TemplateProcessing") {
            addTemplate(spec);
        } else if (type != "ByteLevel") {  // which only adjusts offsets
            throw text::Unsupported("post-processor", type);
        }
    }

    void addTemplate(const Json& spec) {
        std::vector<int64_t> before;
        std::vector<int64_t>* side = &before;
        for (const Json& part : spec.at("single")) {
            if (part.contains("Sequence")) {
                side = &suffix;
                continue;
            }
            const std::string name = part.at("SpecialToken").at("id");
            for (const Json& id : spec.at("special_tokens").at(name).at("ids")) side->push_back(id);
        }
        prefix.insert(prefix.begin(), before.begin(), before.end());
    }

    void encode(std::string_view input, std::vector<int64_t>& ids) const {
        for (const auto& part : inRawText.split(input)) {
            if (part.id) {
                ids.push_back(*part.id);
            } else {
                encodeNormalized(normalize(std::string(text::slice(input, part.bytes))), part.bytes.begin == 0, ids);
            }
        }
    }

    void encodeNormalized(std::string_view input, bool startsInput, std::vector<int64_t>& ids) const {
        for (const auto& part : inNormalizedText.split(input)) {
            if (part.id) {
                ids.push_back(*part.id);
                continue;
            }
            const text::Word whole{std::string(text::slice(input, part.bytes)), startsInput && part.bytes.begin == 0};
            for (const text::Word& word : splitWords(whole)) model.encode(word.text, ids);
        }
    }

    const std::string* tokenOf(int64_t id) const { return added.contains(id) ? &added.at(id) : model.tokenOf(id); }

    std::string decode(std::span<const int64_t> ids, text::Decoding decoding) const {
        std::vector<std::string> tokens;
        for (const int64_t id : ids) {
            if (const std::string* token = tokenOf(id)) tokens.push_back(*token);
        }
        decoder(tokens, decoding);
        std::string joined;
        for (const std::string& token : tokens) joined += token;
        return joined;
    }

    text::Normalizer normalize;
    text::PreTokenizer splitWords;
    text::Bpe model;
    text::Detokenizer decoder;
    text::AddedTokens inRawText;
    text::AddedTokens inNormalizedText;
    std::unordered_map<int64_t, std::string> added;
    std::vector<int64_t> prefix;
    std::vector<int64_t> suffix;
};

Tokenizer::Tokenizer(const Path& file) : file_(file) {
    try {
        pipeline_ = std::make_shared<Pipeline>(text::readPipeline(file));
    } catch (const InputError&) {
        throw;
    } catch (const Json::exception& error) {
        throw InputError(file, "not a valid tokenizer: " + jsonCause(error));
    } catch (const std::runtime_error& error) {
        throw InputError(file, error.what());
    }
}

std::vector<int64_t> Tokenizer::encode(std::string_view input, bool addSpecial) const {
    if (!isUtf8(input)) throw InputError("prompt", "the text is not valid UTF-8");
    std::vector<int64_t> ids;
    try {
        pipeline_->encode(input, ids);
    } catch (const std::runtime_error& error) {
        throw InputError(file_, error.what());
    }
    if (addSpecial) {
        ids.insert(ids.begin(), pipeline_->prefix.begin(), pipeline_->prefix.end());
        ids.insert(ids.end(), pipeline_->suffix.begin(), pipeline_->suffix.end());
    }
    return ids;
}

std::string Tokenizer::decode(std::span<const int64_t> ids) const {
    return pipeline_->decode(ids, text::Decoding::Whole);
}

std::optional<std::string> Tokenizer::piece(int64_t id) const {
    if (pipeline_->tokenOf(id) == nullptr) return std::nullopt;
    return pipeline_->decode({&id, 1}, text::Decoding::Piece);
}

}  // namespace genscope
