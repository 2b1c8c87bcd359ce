#include <charconv>
#include <optional>

#include <nlohmann/json.hpp>

#include "core/base/byte_level.h"
#include "core/base/strings.h"
#include "core/engine/text/pattern.h"
#include "core/engine/text/stages.h"

namespace genscope::text {
namespace {

using Tokens = std::vector<std::string>;

void fuse(Tokens& tokens, Decoding /*decoding*/) {
    std::string joined;
    for (const std::string& token : tokens) joined += token;
    tokens = {joined};
}

void fromByteLevel(Tokens& tokens, Decoding decoding) {
    for (std::string& token : tokens) token = unspellBytes(token);
    fuse(tokens, decoding);
    if (decoding == Decoding::Whole) tokens[0] = toUtf8Lossy(tokens[0]);
}

/// The byte that a token like "<0xE2>" stands for.
std::optional<char> fallbackByte(const std::string& token) {
    unsigned byte = 0;
    if (token.size() != 6 || !token.starts_with("<0x") || token[5] != '>') return std::nullopt;
    if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
    return static_cast<char>(byte);
}

void byteFallback(Tokens& tokens, Decoding decoding) {
    Tokens decoded;
    std::string bytes;
    const auto flush = [&] {
        if (decoding == Decoding::Whole && !isUtf8(bytes)) {
            decoded.insert(decoded.end(), bytes.size(), "\uFFFD");
        } else if (!bytes.empty()) {
            decoded.push_back(bytes);
        }
        bytes.clear();
    };
    for (std::string& token : tokens) {
        if (const auto byte = fallbackByte(token)) {
            bytes += *byte;
        } else {
            flush();
            decoded.push_back(std::move(token));
        }
    }
    flush();
    tokens = std::move(decoded);
}

Detokenizer strip(const Json& spec) {
    return [mark = spec.at("content").get<std::string>(), start = spec.at("start").get<size_t>(),
            stop = spec.at("stop").get<size_t>()](Tokens& tokens, Decoding decoding) {
        if (decoding == Decoding::Piece || mark.empty()) return;
        for (std::string& token : tokens) {
            for (size_t n = 0; n < start && token.starts_with(mark); ++n) token.erase(0, mark.size());
            for (size_t n = 0; n < stop && token.ends_with(mark); ++n) token.resize(token.size() - mark.size());
        }
    };
}

Detokenizer replace(const Json& spec) {
    return [pattern = Pattern::fromSpec(spec.at("pattern")), content = spec.at("content").get<std::string>()](
               Tokens& tokens, Decoding) {
        for (std::string& token : tokens) {
            if (isUtf8(token)) token = pattern.replaceAll(token, content);
        }
    };
}

Detokenizer fromMetaspace(const Json& spec) {
    const bool prepended = spec.value("add_prefix_space", true) && spec.value("prepend_scheme", "always") != "never";
    return [mark = Pattern::literal(spec.at("replacement")), prepended](Tokens& tokens, Decoding decoding) {
        bool drops = prepended && decoding == Decoding::Whole;
        for (std::string& token : tokens) token = mark.replaceAll(token, std::exchange(drops, false) ? "" : " ");
    };
}

void separateBySpaces(Tokens& tokens, Decoding decoding) {
    for (size_t index = decoding == Decoding::Whole ? 1 : 0; index < tokens.size(); ++index) {
        tokens[index].insert(0, " ");
    }
}

Detokenizer detokenizersOf(const Json& specs) {
    std::vector<Detokenizer> stages;
    for (const Json& spec : specs) stages.push_back(makeDecoder(spec));
    return [stages](Tokens& tokens, Decoding decoding) {
        for (const Detokenizer& stage : stages) stage(tokens, decoding);
    };
}

}  // namespace

Detokenizer makeDecoder(const Json& spec) {
    if (spec.is_null()) return separateBySpaces;
    const std::string type = spec.at("type");
    if (type == "Sequence") return detokenizersOf(spec.at("decoders"));
    if (type == "ByteLevel") return fromByteLevel;
    if (type == "ByteFallback") return byteFallback;
    if (type == "Fuse") return fuse;
    if (type == "Strip") return strip(spec);
    if (type == "Replace") return replace(spec);
    if (type == "Metaspace") return fromMetaspace(spec);
    throw Unsupported("decoder", type);
}

}  // namespace genscope::text
