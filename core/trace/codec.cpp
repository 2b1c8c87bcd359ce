#include "core/trace/codec.h"

#include <algorithm>
#include <array>
#include <bitset>
#include <charconv>
#include <cstring>
#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>
#include <simdjson.h>

#include "core/base/json.h"
#include "core/trace/fields.h"

namespace genscope::codec {
namespace {

template <typename T>
concept HasFields = requires(T& value) { fields::of(value, [](const char*, auto&) {}); };

template <typename T>
concept Choice = requires(T value) { namesOf(value); };

void require(bool holds, const char* problem) {
    if (!holds) throw std::runtime_error(problem);
}

/// Writes the text directly: building a tree of it first would cost a small model a twentieth of its step.
class FieldWriter {
public:
    bool inlinesFloats = false;
    fmt::basic_memory_buffer<char, 16384> text;
    std::vector<float> floats;

    template <typename T>
    void write(const T& value) {
        if constexpr (HasFields<T>) {
            char opening = '{';
            fields::of(const_cast<T&>(value), [&](std::string_view name, const auto& field) {
                if (isAbsent(field)) return;
                put(std::exchange(opening, ','), '"', name, '"', ':');
                write(field);
            });
            opening == '{' ? put('{', '}') : put('}');
        } else {
            put(dumpJson(Json(value)));
        }
    }

    template <typename T>
    void write(const std::optional<T>& value) {
        value ? write(*value) : write(nullptr);
    }

    template <typename T>
    void write(const std::vector<T>& values) {
        list(values.size(), [&](size_t index) { write(values[index]); });
    }

    void write(int64_t value) {
        if (Range{0, 10}.contains(value)) return put(static_cast<char>('0' + value));
        const fmt::format_int digits(value);
        put(std::string_view(digits.data(), digits.size()));
    }

    void write(const std::string& value) {
        const auto isPlain = [](char letter) {
            return letter >= ' ' && letter <= '~' && letter != '"' && letter != '\\';
        };
        if (std::ranges::all_of(value, isPlain)) {
            put('"', value, '"');
        } else {
            put(dumpJson(value));
        }
    }

    void write(const FloatArray& array) { append(array.shape, array.values); }
    void write(const std::vector<float>& values) { append({std::ssize(values)}, values); }
    void write(float value) { append({}, {value}); }
    void write(Digest digest) { write(formatDigest(digest)); }
    void write(Range range) {
        list(2, [&](size_t index) { write(index == 0 ? range.begin : range.end); });
    }
    template <Choice T>
    void write(const T& choice) {
        write(std::string(namesOf(choice)[static_cast<size_t>(choice)]));
    }
    void write(const IntArray& array) {
        array.shape.empty() ? write(array.shape) : nest(array.shape, std::span(array.values));
    }

private:
    void putOne(char letter) { text.push_back(letter); }
    void putOne(std::string_view letters) { text.append(letters); }
    template <typename... Parts>
    void put(const Parts&... parts) {
        (putOne(parts), ...);
    }

    template <typename T>
    static bool isAbsent(const T& value) {
        if constexpr ((std::is_arithmetic_v<T> && !std::is_same_v<T, bool>) || std::is_enum_v<T>) {
            return false;
        } else {
            return value == T{};
        }
    }

    template <typename WriteItem>
    void list(size_t count, WriteItem writeItem) {
        put('[');
        for (size_t index = 0; index < count; ++index) {
            if (index > 0) put(',');
            writeItem(index);
        }
        put(']');
    }

    template <typename T>
    void nest(std::span<const int64_t> shape, std::span<const T> values) {
        using Number = std::conditional_t<std::is_same_v<T, float>, double, T>;
        if (shape.empty()) return write(Number{values[0]});
        list(shape[0], [&](size_t index) {
            const size_t stride = values.size() / shape[0];
            nest(shape.subspan(1), values.subspan(index * stride, stride));
        });
    }

    void append(const Shape& shape, const std::vector<float>& values) {
        if (inlinesFloats) return values.empty() ? write(Shape()) : nest(shape, std::span(values));
        put(R"({"at":)");
        write(int64_t{std::ssize(floats)});
        put(R"(,"shape":)");
        write(shape);
        put('}');
        floats.insert(floats.end(), values.begin(), values.end());
    }
};

constexpr size_t kMostFields = 64;

using Element = simdjson::dom::element;
using Array = simdjson::dom::array;

class FieldReader {
public:
    explicit FieldReader(std::string_view floatBytes)
        : floatBytes_(floatBytes), floatCount_(static_cast<int64_t>(floatBytes.size() / sizeof(float))) {}

    template <typename T>
    void read(Element json, T& value) {
        if constexpr (HasFields<T>) {
            // Most fields are absent, so it is quicker to go by the members. Of two with one name, the first counts.
            std::bitset<kMostFields> seen;
            for (const auto member : as<simdjson::dom::object>(json, "a record is not a JSON object")) {
                size_t index = 0;
                fields::of(value, [&](std::string_view name, auto& field) {
                    if (name == member.key && !seen.test(index)) {
                        seen.set(index);
                        if (!member.value.is_null()) read(member.value, field);
                    }
                    ++index;
                });
            }
        } else {
            value = as<T>(json, "a field holds the wrong kind of value");
        }
    }

    template <typename T>
    void read(Element json, std::optional<T>& value) {
        read(json, value.emplace());
    }

    template <typename T>
    void read(Element json, std::vector<T>& values) {
        readList(json, values);
    }

    template <typename T>
    void readList(Element json, std::vector<T>& values) {
        values.clear();
        values.reserve(arrayIn(json).size());
        for (const Element element : arrayIn(json)) read(element, values.emplace_back());
    }

    template <typename T>
    void read(Element json, std::map<std::string, T>& values) {
        for (const auto [key, element] : as<simdjson::dom::object>(json, "a table is not a JSON object"))
            read(element, values[std::string(key)]);
    }

    void read(Element json, FloatArray& array) {
        read(present(json["shape"]), array.shape);
        const std::string_view bytes = take(json, checkedCount(array.shape).value_or(-1));
        array.values.resize(bytes.size() / sizeof(float));
        if (!bytes.empty()) std::memcpy(array.values.data(), bytes.data(), bytes.size());
    }

    void read(Element json, std::vector<float>& values) {
        FloatArray array;
        read(json, array);
        values = std::move(array.values);
    }

    /// A list, or 32-bit integers that lie among the floats.
    void read(Element json, std::vector<int64_t>& values) {
        if (!json.is_object()) return readList(json, values);
        int64_t count = 0;
        read(present(json["integers"]), count);
        const std::string_view bytes = take(json, count);
        values.resize(count);
        for (int64_t index = 0; index < count; ++index) {
            std::int32_t value = 0;
            std::memcpy(&value, &bytes[index * sizeof value], sizeof value);
            values[index] = value;
        }
    }

    void read(Element json, float& value) {
        std::vector<float> values;
        read(json, values);
        require(values.size() == 1, "an array was found where one number was expected");
        value = values[0];
    }

    static void read(Element json, int64_t& value) {
        value = as<int64_t>(json, "a field that should be an integer holds something else");
    }

    static void read(Element json, std::string& value) { value = textIn(json); }

    static void read(Element json, Digest& digest) {
        const std::string_view hex = textIn(json);
        std::uint64_t bits = 0;
        require(hex.size() == 16 && std::from_chars(hex.begin(), hex.end(), bits, 16).ptr == hex.end(),
                "a digest is not 16 hexadecimal digits");
        digest = static_cast<Digest>(bits);
    }

    static void read(Element json, Range& range) {
        read(present(json.at(0)), range.begin);
        read(present(json.at(1)), range.end);
    }

    template <Choice T>
    void read(Element json, T& choice) {
        const auto names = namesOf(choice);
        const auto* found = std::ranges::find(names, textIn(json));
        require(found != names.end(), "a field holds a value that is not one of its choices");
        choice = static_cast<T>(found - names.begin());
    }

    static void read(Element json, IntArray& array) {
        if (countOf(arrayIn(json)) == 0) return;
        for (Element level = json; level.is_array(); level = present(level.at(0))) {
            array.shape.push_back(countOf(arrayIn(level)));
            if (array.shape.back() == 0) break;
        }
        flatten(json, array.shape, array.values);
    }

private:
    std::string_view take(Element json, int64_t count) {
        int64_t at = 0;
        read(present(json["at"]), at);
        require(count >= 0 && at >= 0 && at <= floatCount_ - count, "an array lies outside its blob");
        // Otherwise a small file could name one large array a million times.
        require((floatsRead_ += count) <= floatCount_, "arrays overlap in their blob");
        return floatBytes_.substr(at * sizeof(float), count * sizeof(float));
    }

    template <typename T>
    static T as(Element json, const char* problem) {
        T value{};
        require(json.get(value) == simdjson::SUCCESS, problem);
        return value;
    }

    static Array arrayIn(Element json) {
        return as<Array>(json, "a field that should be an array holds something else");
    }

    static std::string_view textIn(Element json) {
        return as<std::string_view>(json, "a field that should be text holds something else");
    }

    static Element present(simdjson::simdjson_result<Element> found) {
        require(found.error() == simdjson::SUCCESS, "an array or a range lacks one of its parts");
        return found.value_unsafe();
    }

    /// `size` stops counting at 2^24.
    static int64_t countOf(Array array) { return std::distance(array.begin(), array.end()); }

    static void flatten(Element json, std::span<const int64_t> shape, std::vector<int64_t>& values) {
        if (shape.empty()) return read(json, values.emplace_back());
        require(json.is_array() && countOf(arrayIn(json)) == shape[0], "an array is ragged");
        for (const Element element : arrayIn(json)) flatten(element, shape.subspan(1), values);
    }

    std::string_view floatBytes_;
    int64_t floatCount_;
    int64_t floatsRead_ = 0;
};

}  // namespace

template <typename Record>
Encoded encode(const Record& record) {
    FieldWriter encoder;
    encoder.write(record);
    return {fmt::to_string(encoder.text), std::move(encoder.floats)};
}

template <typename Record>
std::string encodeInline(const Record& record) {
    FieldWriter encoder;
    encoder.inlinesFloats = true;
    encoder.write(record);
    // Through the library, which sorts the keys.
    return dumpJson(Json::parse(fmt::to_string(encoder.text)));
}

template std::string encodeInline(const ModelInfo&);
template std::string encodeInline(const Request&);
template std::string encodeInline(const StepRecord&);
template std::string encodeInline(const StepItem&);
template std::string encodeInline(const StepItems&);
template std::string encodeInline(const TensorFigures&);

template <typename Record>
Record decode(std::string_view json, std::string_view floatBytes) {
    // A parser holds on to its memory, which spares a small record most of its cost and is too much for a large one.
    constexpr size_t kSmallBytes = size_t{256} << 10;
    thread_local simdjson::dom::parser kept;
    simdjson::dom::parser own;
    const bool isSmall = json.size() <= kSmallBytes;
    if (!isSmall) requireJsonLimits(json, "a record");
    Element root;
    const auto error = (isSmall ? kept : own).parse(json.empty() ? "" : json.data(), json.size()).get(root);
    if (error == simdjson::MEMALLOC) throw std::bad_alloc();
    if (error != simdjson::SUCCESS)
        throw InputError("a record", fmt::format("not valid JSON: {}", simdjson::error_message(error)));
    Record record;
    FieldReader(floatBytes).read(root, record);
    return record;
}

#define GENSCOPE_CODEC_FOR(...)                  \
    template Encoded encode(const __VA_ARGS__&); \
    template __VA_ARGS__ decode(std::string_view, std::string_view)

GENSCOPE_CODEC_FOR(SessionInfo);
GENSCOPE_CODEC_FOR(Ending);
GENSCOPE_CODEC_FOR(Request);
GENSCOPE_CODEC_FOR(ModelInfo);
GENSCOPE_CODEC_FOR(Segment);
GENSCOPE_CODEC_FOR(StepRecord);
GENSCOPE_CODEC_FOR(Verdict);
GENSCOPE_CODEC_FOR(ReferenceGap);
GENSCOPE_CODEC_FOR(ReferenceOutput);
GENSCOPE_CODEC_FOR(Rounding);
GENSCOPE_CODEC_FOR(Diagnosis);
GENSCOPE_CODEC_FOR(PinnedTensor);
GENSCOPE_CODEC_FOR(StepItem);
GENSCOPE_CODEC_FOR(StepItems);
GENSCOPE_CODEC_FOR(TensorFigures);
GENSCOPE_CODEC_FOR(SavedTensor);
GENSCOPE_CODEC_FOR(Note);
GENSCOPE_CODEC_FOR(BranchName);
GENSCOPE_CODEC_FOR(ModelContents);
GENSCOPE_CODEC_FOR(OperationSlice);
GENSCOPE_CODEC_FOR(Testimony);
GENSCOPE_CODEC_FOR(LoadOptions);
GENSCOPE_CODEC_FOR(RunOptions);
GENSCOPE_CODEC_FOR(TopK);
GENSCOPE_CODEC_FOR(FloatArray);
GENSCOPE_CODEC_FOR(IntArray);
GENSCOPE_CODEC_FOR(std::vector<int64_t>);
GENSCOPE_CODEC_FOR(std::vector<std::string>);

}  // namespace genscope::codec
