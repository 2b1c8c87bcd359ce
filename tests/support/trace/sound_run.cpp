#include "tests/support/trace/sound_run.h"

#include <algorithm>
#include <map>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

namespace genscope::test {
namespace {

using Integers = std::vector<int64_t>;
using Letters = std::vector<std::string>;  // for each row, the origin of each slot

constexpr int64_t kHeads = 2;
constexpr int64_t kHeadWidth = 4;
constexpr int64_t kWidth = kHeads * kHeadWidth;
constexpr int64_t kNeverFed = 99;

constexpr const char* kModel = R"({
    "dtype": "float32", "width": 8, "vocabulary": 100, "context": 64, "positions": "rotary", "position_axes": 1,
    "eos_ids": [2], "tokens": {"pad": 0, "bos": 1}, "embedding_norm": 1.0, "embedding_weights": [{"device": "cpu"}],
    "layers": [{"mask": "full_attention"}, {"mask": "full_attention"}]})";

void patchAt(Json& target, const std::string& path, const Json& value);

Json patched(Json target, const Json& changes) {
    for (const auto& [path, value] : changes.items()) patchAt(target, path, value);
    return target;
}

void patchAt(Json& target, const std::string& path, const Json& value) {
    if (path.empty()) {
        target = target.is_object() && value.is_object() ? patched(target, value) : value;
        return;
    }
    const std::string name = path.substr(0, path.find('/'));
    const std::string rest = path.substr(std::min(name.size() + 1, path.size()));
    if (name == "*") {
        if (target.empty()) throw std::runtime_error("there is nothing for " + path + " to change");
        for (Json& item : target) patchAt(item, rest, value);
    } else if (target.is_array()) {
        patchAt(target.at(std::stoul(name)), rest, value);
    } else if (rest.empty() && value.is_null()) {
        if (target.erase(name) == 0) throw std::runtime_error("there is no field " + name + " to remove");
    } else {
        patchAt(target[name], rest, value);
    }
}

Json filled(const Integers& shape, Json value) {
    for (auto size = shape.rbegin(); size != shape.rend(); ++size) value = Json(static_cast<size_t>(*size), value);
    return value;
}

std::string digestOf(int64_t number) {
    return fmt::format("{:016x}", number);
}

/// The slots in that range which are padding, or those which are not.
Json runsOf(const std::string& letters, int64_t begin, int64_t end, bool ofPadding) {
    Json runs = Json::array();
    for (int64_t slot = std::max<int64_t>(begin, 0); slot < end; ++slot) {
        if ((letters[slot] == '_') != ofPadding) continue;
        if (runs.empty() || runs.back()[1] != slot) runs.push_back(Integers{slot, slot});
        runs.back()[1] = slot + 1;
    }
    return runs;
}

bool recurs(const Json& layer) {
    return layer.at("mask") == "linear_attention";
}

/// One forward call on a rectangle of tokens.
struct Call {
    const Json& model;
    const Json& ids;
    Letters held;  // after the call
    int64_t past;
    int64_t rows = std::ssize(ids);
    int64_t fed = std::ssize(ids.at(0));
    int64_t end = past + fed;

    Json positions() const {
        std::vector<Integers> all(rows);
        for (int64_t row = 0; row < rows; ++row) {
            for (int64_t slot = past; slot < end; ++slot)
                all[row].push_back(slot - std::count(held[row].begin(), held[row].begin() + slot, '_'));
        }
        return all;
    }

    Json mask(const Json& layer) const {
        Json runs;
        for (const std::string& letters : held) {
            for (int64_t seen = past + 1; seen <= end; ++seen)
                runs.push_back(runsOf(letters, seen - layer.value("window", seen), seen, false));
        }
        return {{"kind", layer.at("mask")}, {"rows", rows}, {"queries", fed}, {"keys", end}, {"runs", runs}};
    }

    Json kv() const {
        return {{"kind", "dynamic"},
                {"dtype", model.at("dtype")},
                {"k_proj", {rows, fed, kHeads, kHeadWidth}},
                {"shape", {rows, kHeads, end, kHeadWidth}},
                {"length_before", past},
                {"length_after", end}};
    }

    Json state() const {
        Json state{{"length", fed}};
        for (int64_t row = 0; row < rows; ++row) {
            state["padding"].push_back(std::ranges::count(held[row].substr(past), '_'));
            state["before"].push_back(digestOf(past == 0 ? 0 : (row * 0x100) + past));
            state["after"].push_back(digestOf((row * 0x100) + end));
        }
        return state;
    }

    void addLayer(Json& step, int64_t index) const {
        const Json& info = model.at("layers").at(index);
        Json layer{{"layer", index}, {"norm", filled({rows, fed}, 1.0)}, {"projection", filled({rows, fed, 4}, 0.0)}};
        Json shard{{"device", "cpu"}, {"inputs", Integers{2}}};
        if (recurs(info)) {
            shard["state"] = state();
        } else {
            shard["kv"] = kv();
            layer["mask"] = step["masks"].size();
            step["masks"].push_back(mask(info));
        }
        layer["shards"].push_back(shard);
        step["layers"].push_back(layer);
    }

    Json inputs() const {
        const auto input = [](const char* path, const Integers& shape, const Json& dtype) {
            return Json{{"path", path}, {"shape", shape}, {"dtype", dtype}, {"device", "cpu"}};
        };
        return {input("input_ids", {rows, fed}, "int64"), input("attention_mask", {rows, end}, "int64"),
                input("hidden_states", {rows, fed, kWidth}, model.at("dtype"))};
    }

    Json embeddings() const {
        Json all = Json::array();
        for (int64_t row = 0; row < rows; ++row) {
            for (int64_t index = 0; index < fed; ++index) {
                if (ids[row].at(index) != -1) continue;
                all.push_back({{"row", row}, {"index", index}, {"digest", digestOf(past + index + 1)}, {"norm", 1.0}});
            }
        }
        return all;
    }

    Json prompts() const {
        Json all(rows, Json::object());
        for (int64_t row = 0; row < rows; ++row) {
            all[row]["ids"] = ids[row];
            all[row]["padding"] = runsOf(held[row].substr(past), 0, fed, true);
        }
        for (const Json& each : embeddings()) all[each["row"].get<size_t>()]["digests"].push_back(each["digest"]);
        return all;
    }

    /// It agrees with the step at the last position of row 0.
    Json reference(int64_t number) const {
        return {{"step", number},
                {"past", end - 1},
                {"indices", Json::array({Integers{fed - 1, fed}})},
                {"layers", {0, 1}},
                {"windows", {0, 0}},
                {"norm", filled({2, 1}, 1.0)},
                {"projection", filled({2, 1, 4}, 0.0)},
                {"logits", std::vector{5.0}}};
    }
};

/// What earlier steps have left to one model.
struct Loop {
    Letters held;
    std::optional<int64_t> request;
};

class SoundRun {
public:
    explicit SoundRun(Json model) : model_(std::move(model)) {}

    Json step(const Json& given, int64_t number) {
        Json step{{"model", given.value("model", 0)}, {"failed", given.contains("error")}, {"cache", 0}};
        step.update(given.contains("batch") ? served(given) : plain(given, number));
        return patched(step, given);
    }

private:
    static Letters originsOf(const Json& ids, char ofTokens) {
        Letters origins;
        for (const Json& row : ids) {
            std::string& letters = origins.emplace_back();
            for (const Json& id : row) letters += id == -1 ? 'e' : ofTokens;
        }
        return origins;
    }

    Json plain(const Json& given, int64_t number) {
        Loop& loop = loops_[given.value("model", 0)];
        const Json& ids = given.at("ids");
        const bool startsRequest = given.contains("request") || !loop.request;
        const Letters origins = given.value("origins", originsOf(ids, startsRequest ? 'p' : 'g'));
        const int64_t past = given.value("past", loop.held.empty() ? 0 : std::ssize(loop.held[0]));
        Call call{model_, ids, loop.held, past};
        call.held.resize(call.rows);
        for (int64_t row = 0; row < call.rows; ++row) {
            call.held[row].resize(past, '?');
            call.held[row] += origins.at(row);
        }
        if (!given.contains("error")) loop.held = call.held;

        const Integers chosen = given.value("chosen", Integers(call.rows, -1));
        Json step{{"row_count", call.rows},  {"past", past},
                  {"fed", call.fed},         {"origins", origins},
                  {"chosen", chosen},        {"positions", call.positions()},
                  {"inputs", call.inputs()}, {"embeddings", call.embeddings()}};
        if (startsRequest) {
            loop.request = requests_++;
            step["request"] = {{"inferred", !given.contains("request")},
                               {"prompts", call.prompts()},
                               {"eos_ids", model_.at("eos_ids")}};
            if (given.contains("request")) step["request"]["settings"] = {{"mode", "greedy_search"}};
        }
        for (int64_t row = 0; row < call.rows; ++row) {
            step["sequences"].push_back(
                {{"id", row}, {"request", *loop.request}, {"row", row}, {"fed", call.fed}, {"past", past}});
            if (given.contains("error")) continue;
            const Json top{{"ids", Integers{chosen.at(row) < 0 ? kNeverFed : chosen[row]}},
                           {"logits", std::vector{5.0}},
                           {"probabilities", std::vector{0.9}}};
            step["rows"].push_back({{"choice_index", call.fed - 1}, {"top", top}});
        }
        const int64_t reached =
            given.contains("error") ? given["error"].value("layer", -1) + 1 : std::ssize(model_.at("layers"));
        for (int64_t layer = 0; layer < reached; ++layer) call.addLayer(step, layer);
        if (given.contains("reference_output")) step["reference_output"] = call.reference(number);
        return step;
    }

    /// A serving engine's step, which is stored as columns.
    Json served(const Json& given) const {
        const Json& columns = given.at("batch");
        const Integers starts = columns.at("starts");
        const Integers pasts = columns.at("pasts");
        Json batch{{"origins", std::string(starts.back(), 'p')}, {"device", "cpu"}};
        Json mask{{"kind", "full_attention"}};
        for (size_t sequence = 0; sequence < pasts.size(); ++sequence) {
            const int64_t end = pasts[sequence] + starts.at(sequence + 1) - starts[sequence];
            for (int64_t slot = pasts[sequence]; slot < end; ++slot) batch["positions"].push_back(slot);
            mask["lengths"].push_back(end);
        }
        batch["masks"].push_back(mask);
        Json keys{{"block_size", 2}};
        for (int64_t index = 0; const Json& layer : model_.at("layers")) {
            batch["layer_masks"].push_back(recurs(layer) ? -1 : 0);
            if (!recurs(layer)) keys["layers"].push_back(index);
            ++index;
        }
        return {{"row_count", 1},         {"past", 0},      {"fed", starts.back()},
                {"chosen", Integers{-1}}, {"batch", batch}, {"pool", {{"keys", Json::array({keys})}}}};
    }

    Json model_;
    std::map<int, Loop> loops_;  // by model
    int64_t requests_ = 0;
};

}  // namespace

Json withDefaults(const Json& text) {
    Json trace = text;
    trace["model"] = patched(Json::parse(kModel), text.value("model", Json::object()));
    SoundRun run(trace["model"]);
    for (int64_t number = 0; Json & step : trace.at("steps")) step = run.step(step, number++);
    return trace;
}

}  // namespace genscope::test
