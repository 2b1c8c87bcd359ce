#include "tests/support/trace/text_trace.h"

#include <set>

#include <nlohmann/json.hpp>

#include "core/base/mapped_file.h"
#include "core/trace/codec.h"
#include "core/trace/database.h"
#include "tests/support/trace/sound_run.h"

namespace genscope::test {
namespace {

/// A number with a point goes into the row's blob, unless the format keeps it in the JSON.
bool isFloatField(const std::string& name, const Json& value) {
    static const std::set<std::string> kInJson{"drift", "embedding_norm", "rate", "temperature"};
    if (value.is_array()) return !value.empty() && isFloatField(name, value[0]);
    return !kInJson.contains(name) && (value.is_number_float() || value == "NaN" || value == "Inf" || value == "-Inf");
}

void appendFloats(const Json& value, std::vector<float>& floats) {
    if (value.is_array()) {
        for (const Json& item : value) appendFloats(item, floats);
    } else {
        floats.push_back(value.is_string() ? std::stof(value.get<std::string>()) : value.get<float>());
    }
}

/// One `info` column with its floats.
template <typename Record>
class Info {
public:
    explicit Info(Json json) : json_(std::move(json)) {
        moveFloats(json_, Json::json_pointer(), "");
        codec::decode<Record>(text(), floats().bytes);  // throws for a value of the wrong kind
        // The reader skips a name that it does not know, so only a known one refuses a value that fits no field.
        static std::set<std::string> known;
        for (const auto& [names, place] : fields_) {
            if (known.contains(names)) continue;
            Json spoilt = json_;
            spoilt[place] = Json::parse("[[true]]");
            if (isRead(spoilt)) throw std::runtime_error("the format has no field " + place.to_string());
            known.insert(names);
        }
    }

    std::string text() const { return json_.dump(); }
    Blob floats() const { return Blob::of(floats_); }

private:
    bool isRead(const Json& json) const try {
        codec::decode<Record>(json.dump(), floats().bytes);
        return true;
    } catch (const std::exception&) {
        return false;
    }

    void moveFloats(Json& node, const Json::json_pointer& place, const std::string& names) {
        if (!node.is_structured()) return;
        for (const auto& [name, value] : node.items()) {
            const std::string inner = node.is_object() ? names + "/" + name : names;
            if (node.is_object()) fields_.try_emplace(inner, place / name);
            if (!isFloatField(name, value)) {
                moveFloats(value, place / name, inner);
                continue;
            }
            Json stored{{"at", floats_.size()}, {"shape", Json::array()}};
            for (const Json* level = &value; level->is_array(); level = &level->at(0))
                stored["shape"].push_back(level->size());
            appendFloats(value, floats_);
            value = stored;
        }
    }

    Json json_;
    std::vector<float> floats_;
    std::map<std::string, Json::json_pointer> fields_;  // by their names from the top, without indices
};

template <typename Attachment>
void attach(Database& file, int64_t number, Json& step, const std::string& kind) {
    Json given = take(step, kind, nullptr);
    if (given.is_null()) return;
    given["step"] = number;
    const Info<Attachment> info(given);
    file.execute("INSERT INTO attachments VALUES (NULL, ?, ?, ?, ?)", number, kind, info.text(), info.floats());
}

void insertStep(Database& file, int64_t number, Json step) {
    Json requests = take(step, "requests", Json::array());
    if (step.contains("request")) requests.push_back(take(step, "request", nullptr));
    for (const Json& request : requests) {
        file.execute("INSERT INTO requests SELECT 0, count(*), ?, ? FROM requests", number,
                     Info<Request>(request).text());
    }
    for (const Json& segment : take(step, "segments", Json::array())) {
        const Info<Segment> info(segment);
        file.execute("INSERT INTO segments VALUES (NULL, 0, ?, ?, ?)", number, info.text(), info.floats());
    }
    attach<ReferenceOutput>(file, number, step, "reference_output");
    attach<ReferenceGap>(file, number, step, "reference");
    attach<Rounding>(file, number, step, "rounding");
    attach<Diagnosis>(file, number, step, "diagnosis");
    attach<ModelContents>(file, number, step, "contents");
    attach<Testimony>(file, number, step, "testimony");

    const auto integer = [&](const char* name) { return take(step, name, nullptr).get<int64_t>(); };
    const auto list = [&](const char* name) { return take(step, name, Json::array()).dump(); };
    const auto cache = step.contains("cache") ? std::optional(integer("cache")) : std::nullopt;
    const int64_t failed = take(step, "failed", false) == true ? 1 : 0;
    file.execute("INSERT INTO steps VALUES (?, 0, ?, ?, ?, ?, ?, ?, ?, 0, ?, ?, ?, ?, ?)", number, number,
                 integer("model"), cache, integer("row_count"), integer("past"), integer("fed"), failed,
                 list("origins"), list("ids"), list("positions"), list("slots"), list("chosen"));
    const Info<StepRecord> details(step);
    file.execute("INSERT INTO details VALUES (?, ?, ?)", number, details.text(), details.floats());
}

}  // namespace

Json take(Json& object, const std::string& name, const Json& otherwise) {
    Json value = object.contains(name) ? object[name] : otherwise;
    object.erase(name);
    return value;
}

void requireAllTaken(const Json& object) {
    if (!object.empty()) throw std::runtime_error("there is no field " + object.begin().key());
}

void writeTextTrace(const Json& text, const Path& path) {
    Json trace = withDefaults(text);
    Database file(path, Database::Mode::Create);
    file.executeScript("PRAGMA synchronous = OFF; BEGIN");
    file.executeScript(std::string(MappedFile(GENSCOPE_TEST_SOURCES "/../core/trace/schema.sql").bytes()).c_str());
    file.execute("INSERT INTO session VALUES (?)", Info<SessionInfo>(take(trace, "session", Json::object())).text());
    const std::string model = Info<ModelInfo>(take(trace, "model", nullptr)).text();
    const Json tokens = take(trace, "tokens", Json::object());
    for (const auto& [id, piece] : tokens.items())
        file.execute("INSERT INTO tokens VALUES (0, ?, ?)", int64_t{std::stoi(id)}, Blob{piece.get<std::string>()});
    for (int64_t number = 0; const Json& step : take(trace, "steps", nullptr)) insertStep(file, number++, step);
    requireAllTaken(trace);
    file.execute("INSERT INTO models SELECT DISTINCT model, ? FROM steps", model);
    file.executeScript("INSERT INTO branches VALUES (0, NULL, 0, 'main'); INSERT INTO ending VALUES ('{}'); COMMIT");
}

}  // namespace genscope::test
