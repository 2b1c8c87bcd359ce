#pragma once

#include <set>
#include <string>
#include <unordered_map>

#include "core/trace/database.h"
#include "core/trace/records.h"

namespace genscope {

/// Masks keys, passwords and home folders in text. secrets.txt says what a secret looks like.
class Secrets {
public:
    Secrets() = default;
    /// Those in the program's command and script are then masked wherever they recur, whatever stands around them.
    explicit Secrets(const SessionInfo& session);

    std::string masked(std::string_view text) const;
    /// Every string of a record.
    std::string maskedJson(std::string_view json) const;
    /// It still runs, for whoever puts the secrets back.
    std::string maskedCommand(std::string_view command) const;

private:
    std::string withoutSecrets(std::string_view text) const;

    std::set<std::string> known_;
    mutable std::unordered_map<std::string, std::string> literals_;  // most strings of a trace recur in every step
};

/// In a copy of a trace, which an older release may have written. Returns whether there were any.
bool maskSecrets(Database& trace, int64_t formatVersion);

}  // namespace genscope
