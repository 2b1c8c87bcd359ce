#include "core/io/config.h"

#include <algorithm>
#include <functional>
#include <limits>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "core/base/settings_file.h"

namespace genscope {
namespace {

/// Far above any real model, and low enough that the product of two sizes cannot overflow.
constexpr int64_t kMaxSize = int64_t{1} << 28;

}  // namespace

Config::Config() : object_(std::make_shared<Json>(Json::object())) {}

Config Config::read(const Path& file) {
    Config config;
    config.object_ = std::make_shared<Json>(readSettingsFile(file));
    config.file_ = file;
    return config;
}

const Json* Config::find(const std::string& key) const {
    const auto found = object_->find(key);
    return found == object_->end() || found->is_null() ? nullptr : &*found;
}

bool Config::has(const std::string& key) const {
    return find(key) != nullptr;
}

bool Config::isNull(const std::string& key) const {
    return object_->contains(key) && !has(key);
}

bool Config::isText(const std::string& key) const {
    return has(key) && find(key)->is_string();
}

std::vector<std::string> Config::keys() const {
    std::vector<std::string> keys;
    for (const auto& entry : object_->items()) keys.push_back(entry.key());
    return keys;
}

Config Config::child(const std::string& key) const {
    Config child;
    child.file_ = file_;
    child.prefix_ = prefix_ + key + ".";
    if (const Json* value = find(key)) {
        if (!value->is_object()) reject(key, "expected an object");
        child.object_ = std::shared_ptr<const Json>(object_, value);
    }
    return child;
}

int64_t Config::count(const std::string& key, int64_t fallback) const {
    const Json* value = find(key);
    if (value == nullptr) return fallback;
    const double number = toNumber(key, *value);
    if (!(number >= 0 && number <= kMaxSize) || number != std::floor(number)) {
        reject(key, fmt::format("expected a whole number up to {}", kMaxSize));
    }
    return static_cast<int64_t>(number);
}

int64_t Config::size(const std::string& key, int64_t fallback) const {
    const int64_t value = count(key, fallback);
    if (value < 1) reject(key, "expected a positive number");
    return value;
}

double Config::toNumber(const std::string& key, const Json& value) const {
    if (value.is_number()) return value.get<double>();
    const Json word = value.is_object() ? value.value("__float__", Json()) : Json();
    if (word != "Infinity" && word != "-Infinity") reject(key, "expected a number");
    return (word == "Infinity" ? 1 : -1) * std::numeric_limits<double>::infinity();
}

double Config::number(const std::string& key, double fallback) const {
    return has(key) ? toNumber(key, *find(key)) : fallback;
}

double Config::requiredNumber(const std::string& key) const {
    if (!has(key)) reject(key, "expected a number");
    return number(key, 0);
}

bool Config::flag(const std::string& key, bool fallback) const {
    if (has(key) && !find(key)->is_boolean()) reject(key, "expected true or false");
    return has(key) ? find(key)->get<bool>() : fallback;
}

std::string Config::text(const std::string& key, const std::string& fallback) const {
    if (has(key) && !isText(key)) reject(key, "expected a string");
    return has(key) ? find(key)->get<std::string>() : fallback;
}

std::vector<const Json*> Config::elements(const std::string& key) const {
    const Json* value = find(key);
    if (value == nullptr) return {};
    if (!value->is_array()) return {value};
    std::vector<const Json*> elements;
    for (const Json& element : *value) elements.push_back(&element);
    return elements;
}

std::vector<int64_t> Config::integers(const std::string& key) const {
    std::vector<int64_t> values;
    for (const Json* element : elements(key)) {
        if (!element->is_number_integer()) reject(key, "expected integers");
        values.push_back(element->get<int64_t>());
    }
    return values;
}

std::vector<std::vector<int64_t>> Config::integerLists(const std::string& key) const {
    std::vector<std::vector<int64_t>> lists;
    for (const Json* list : elements(key)) {
        if (!list->is_array() || list->empty() ||
            !std::all_of(list->begin(), list->end(), std::mem_fn(&Json::is_number_integer)))
            reject(key, "expected lists of integers");
        lists.push_back(list->get<std::vector<int64_t>>());
    }
    return lists;
}

std::vector<double> Config::numbers(const std::string& key) const {
    std::vector<double> values;
    for (const Json* element : elements(key)) values.push_back(toNumber(key, *element));
    return values;
}

std::vector<std::string> Config::texts(const std::string& key) const {
    std::vector<std::string> values;
    for (const Json* element : elements(key)) {
        if (!element->is_string()) reject(key, "expected strings");
        values.push_back(element->get<std::string>());
    }
    return values;
}

std::string Config::quote(const std::string& key) const {
    constexpr size_t kMaxShown = 200;
    return has(key) ? dumpJson(*find(key)).substr(0, kMaxShown) : "missing";
}

std::string Config::describe(const std::string& key) const {
    return fmt::format("{}{} is {}", prefix_, key, quote(key));
}

void Config::reject(const std::string& key, const std::string& problem) const {
    throw InputError(file_, describe(key) + ": " + problem);
}

void Config::refuse(const std::string& key, const std::string& supported) const {
    throw Unsupported(file_, fmt::format("{}, which genscope's own engine cannot run{}", describe(key),
                                         supported.empty() ? "" : " (it runs " + supported + ")"));
}

}  // namespace genscope
