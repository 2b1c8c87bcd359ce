#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/base/json.h"
#include "core/base/shape.h"

namespace genscope {

/// A JSON object from a config file. A null counts as absent; a value of the wrong type is refused by its key.
class Config {
public:
    /// An empty config.
    Config();
    static Config read(const Path& file);

    const Path& file() const { return file_; }
    bool has(const std::string& key) const;
    /// Present, and null. For some keys that differs from being left out.
    bool isNull(const std::string& key) const;
    bool isText(const std::string& key) const;
    std::vector<std::string> keys() const;

    /// The object under `key`; an empty one if there is none.
    Config child(const std::string& key) const;

    /// A positive integer.
    int64_t size(const std::string& key, int64_t fallback) const;
    /// Any that is not negative.
    int64_t count(const std::string& key, int64_t fallback) const;
    double number(const std::string& key, double fallback) const;
    double requiredNumber(const std::string& key) const;
    bool flag(const std::string& key, bool fallback) const;
    std::string text(const std::string& key, const std::string& fallback = "") const;

    /// Empty if absent. A lone value is a list of one.
    std::vector<int64_t> integers(const std::string& key) const;
    std::vector<std::vector<int64_t>> integerLists(const std::string& key) const;
    std::vector<double> numbers(const std::string& key) const;
    std::vector<std::string> texts(const std::string& key) const;

    /// The first of two spellings that is present, or else the second.
    std::string either(const std::string& key, const std::string& other) const { return has(key) ? key : other; }

    /// The value as JSON, cut short for a message.
    std::string quote(const std::string& key) const;
    /// The value is wrong.
    [[noreturn]] void reject(const std::string& key, const std::string& problem) const;
    /// The value is fine, but not implemented here. Throws `Unsupported`.
    [[noreturn]] void refuse(const std::string& key, const std::string& supported = "") const;

private:
    const Json* find(const std::string& key) const;
    std::vector<const Json*> elements(const std::string& key) const;
    double toNumber(const std::string& key, const Json& value) const;
    std::string describe(const std::string& key) const;

    std::shared_ptr<const Json> object_;
    Path file_;
    std::string prefix_;
};

}  // namespace genscope
