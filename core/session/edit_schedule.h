#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "core/target/tampering.h"

namespace genscope {

/// With the values in the file that it names, if it takes any. A trace's own edits are never read this way.
Edit readEdit(const std::string& text);

/// The edits to make at certain steps.
class EditSchedule {
public:
    EditSchedule() = default;
    /// From STEP:EDIT.
    explicit EditSchedule(const std::vector<std::string>& given);

    std::vector<Edit> at(int64_t step) const;
    bool empty() const { return byStep_.empty(); }
    int64_t firstStep() const { return byStep_.begin()->first; }
    int64_t lastStep() const { return byStep_.rbegin()->first; }

private:
    std::map<int64_t, std::vector<Edit>> byStep_;
};

}  // namespace genscope
