#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace genscope {

/// The edits to make at certain steps.
class EditSchedule {
public:
    EditSchedule() = default;
    /// From STEP:EDIT.
    explicit EditSchedule(const std::vector<std::string>& given);

    std::vector<std::string> at(int64_t step) const;
    bool empty() const { return byStep_.empty(); }
    int64_t firstStep() const { return byStep_.begin()->first; }
    int64_t lastStep() const { return byStep_.rbegin()->first; }

private:
    std::map<int64_t, std::vector<std::string>> byStep_;
};

}  // namespace genscope
