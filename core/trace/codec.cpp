#include "core/trace/codec.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>

#include <nlohmann/json.hpp>

#include "core/base/json.h"
#include "core/trace/fields.h"

namespace genscope::codec {
namespace {

// In the order of Segment::Kind.
constexpr std::array<std::string_view, 3> kSegmentKinds{"text", "ids", "embeddings"};

template <typename T>
concept HasFields = requires(T& value) { fields::of(value, [](const char*, auto&) {}); };

void require(bool holds, const char* problem) {
    if (!holds) throw std::runtime_error(problem);
}

class Encoder {
public:
    bool inlinesFloats = false;
    std::vector<float> floats;

    template <typename T>
    Json write(const T& value) {
        if constexpr (HasFields<T>) {
            Json object = Json::object();
            fields::of(const_cast<T&>(value), [&](const char* name, const auto& field) {
                if (!isAbsent(field)) object[name] = write(field);
            });
            return object;
        } else {
            return value;
        }
    }

    template <typename T>
    Json write(const std::optional<T>& value) {
        return value ? write(*value) : Json();
    }

    template <typename T>
    Json write(const std::vector<T>& values) {
        Json array = Json::array();
        for (const T& value : values) array.push_back(write(value));
        return array;
    }

    Json write(const FloatArray& array) { return append(array.shape, array.values); }
    Json write(const std::vector<float>& values) { return append({std::ssize(values)}, values); }
    Json write(float value) { return append({}, {value}); }
    static Json write(Digest digest) { return formatDigest(digest); }
    static Json write(Range range) { return {range.begin, range.end}; }
    static Json write(Segment::Kind kind) { return kSegmentKinds[static_cast<size_t>(kind)]; }
    static Json write(const IntArray& array) {
        return array.shape.empty() ? Json::array() : nest(array.shape, std::span(array.values));
    }

private:
    template <typename T>
    static bool isAbsent(const T& value) {
        if constexpr ((std::is_arithmetic_v<T> && !std::is_same_v<T, bool>) || std::is_enum_v<T>) {
            return false;
        } else {
            return value == T{};
        }
    }

    template <typename T>
    static Json nest(std::span<const int64_t> shape, std::span<const T> values) {
        if (shape.empty()) return values[0];
        Json array = Json::array();
        for (int64_t index = 0; index < shape[0]; ++index) {
            const size_t stride = values.size() / shape[0];
            array.push_back(nest(shape.subspan(1), values.subspan(index * stride, stride)));
        }
        return array;
    }

    Json append(const Shape& shape, const std::vector<float>& values) {
        if (inlinesFloats) return values.empty() ? Json::array() : nest(shape, std::span(values));
        Json reference{{"at", floats.size()}, {"shape", shape}};
        floats.insert(floats.end(), values.begin(), values.end());
        return reference;
    }
};

class Decoder {
public:
    explicit Decoder(std::string_view floatBytes)
        : floatBytes_(floatBytes), floatCount_(static_cast<int64_t>(floatBytes.size() / sizeof(float))) {}

    template <typename T>
    void read(const Json& json, T& value) {
        if constexpr (HasFields<T>) {
            require(json.is_object(), "a record is not a JSON object");
            fields::of(value, [&](const char* name, auto& field) {
                const auto found = json.find(name);
                if (found != json.end() && !found->is_null()) read(*found, field);
            });
        } else {
            json.get_to(value);
        }
    }

    template <typename T>
    void read(const Json& json, std::optional<T>& value) {
        read(json, value.emplace());
    }

    template <typename T>
    void read(const Json& json, std::vector<T>& values) {
        values.clear();
        for (const Json& element : json.get_ref<const Json::array_t&>()) read(element, values.emplace_back());
    }

    void read(const Json& json, FloatArray& array) {
        int64_t at = 0;
        read(json.at("at"), at);
        read(json.at("shape"), array.shape);
        const auto count = checkedCount(array.shape);
        require(count && at >= 0 && at <= floatCount_ - *count, "an array lies outside its blob");
        // Otherwise a small file could name one large array a million times.
        require((floatsRead_ += *count) <= floatCount_, "arrays overlap in their blob");
        array.values.resize(*count);
        if (*count > 0) std::memcpy(array.values.data(), &floatBytes_[at * sizeof(float)], *count * sizeof(float));
    }

    void read(const Json& json, std::vector<float>& values) {
        FloatArray array;
        read(json, array);
        values = std::move(array.values);
    }

    void read(const Json& json, float& value) {
        std::vector<float> values;
        read(json, values);
        require(values.size() == 1, "an array stands where one number belongs");
        value = values[0];
    }

    static void read(const Json& json, int64_t& value) {
        require(json.is_number_integer(), "something other than an integer stands where one belongs");
        value = json.get<int64_t>();
    }

    static void read(const Json& json, Digest& digest) {
        const auto& hex = json.get_ref<const std::string&>();
        std::uint64_t bits = 0;
        require(hex.size() == 16 && std::from_chars(hex.data(), hex.data() + 16, bits, 16).ptr == hex.data() + 16,
                "a digest is not 16 hexadecimal digits");
        digest = static_cast<Digest>(bits);
    }

    static void read(const Json& json, Range& range) {
        read(json.at(0), range.begin);
        read(json.at(1), range.end);
    }

    static void read(const Json& json, Segment::Kind& kind) {
        const auto* found = std::ranges::find(kSegmentKinds, json.get_ref<const std::string&>());
        require(found != kSegmentKinds.end(), "a segment is of an unknown kind");
        kind = static_cast<Segment::Kind>(found - kSegmentKinds.begin());
    }

    static void read(const Json& json, IntArray& array) {
        require(json.is_array(), "something other than an array stands where one belongs");
        if (json.empty()) return;
        for (const Json* level = &json; level->is_array(); level = &level->front()) {
            array.shape.push_back(static_cast<int64_t>(level->size()));
            if (level->empty()) break;
        }
        flatten(json, array.shape, array.values);
    }

private:
    static void flatten(const Json& json, std::span<const int64_t> shape, std::vector<int64_t>& values) {
        if (shape.empty()) return read(json, values.emplace_back());
        require(json.is_array() && static_cast<int64_t>(json.size()) == shape[0], "an array is ragged");
        for (const Json& element : json) flatten(element, shape.subspan(1), values);
    }

    std::string_view floatBytes_;
    int64_t floatCount_;
    int64_t floatsRead_ = 0;
};

}  // namespace

template <typename Record>
Encoded encode(const Record& record) {
    Encoder encoder;
    std::string json = dumpJson(encoder.write(record));
    return {std::move(json), std::move(encoder.floats)};
}

template <typename Record>
std::string encodeInline(const Record& record) {
    return dumpJson(Encoder{.inlinesFloats = true}.write(record));
}

template std::string encodeInline(const ModelInfo&);
template std::string encodeInline(const StepRecord&);

template <typename Record>
Record decode(std::string_view json, std::string_view floatBytes) {
    Record record;
    Decoder(floatBytes).read(parseJson(json, "a record"), record);
    return record;
}

#define GENSCOPE_CODEC_FOR(...)                  \
    template Encoded encode(const __VA_ARGS__&); \
    template __VA_ARGS__ decode(std::string_view, std::string_view)

GENSCOPE_CODEC_FOR(SessionInfo);
GENSCOPE_CODEC_FOR(ModelInfo);
GENSCOPE_CODEC_FOR(Segment);
GENSCOPE_CODEC_FOR(StepRecord);
GENSCOPE_CODEC_FOR(Verdict);
GENSCOPE_CODEC_FOR(ReferenceGap);
GENSCOPE_CODEC_FOR(PinnedTensor);
GENSCOPE_CODEC_FOR(IntArray);
GENSCOPE_CODEC_FOR(std::vector<int64_t>);
GENSCOPE_CODEC_FOR(std::vector<std::string>);

}  // namespace genscope::codec
