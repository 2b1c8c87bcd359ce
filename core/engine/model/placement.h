#pragma once

#include <set>
#include <string>
#include <vector>

#include "core/engine/device/device.h"
#include "core/trace/records.h"

namespace genscope {

/// The devices that share a layer, one shard each.
using Shards = std::vector<Device>;

/// How a module's weight is split over the shards.
enum class Split : std::uint8_t { None, Columns, ColumnsGathered, Rows, Experts };

/// Which device holds what. The devices form stages of `tp` shards each, and the layers are dealt to the stages.
class Placement {
public:
    explicit Placement(const LoadOptions& options);

    const std::vector<Device>& devices() const { return devices_; }
    /// Where a step's inputs are made and its logits are read.
    Device host() const;
    Shards shardsOf(int64_t layer, int64_t layerCount) const;

    /// `usual` applies when the user gave no plan. Otherwise the longest pattern that ends `module` decides.
    Split splitOf(const std::string& module, Split usual);
    /// The plan's patterns that no call of `splitOf` has matched.
    std::vector<std::string> unusedPatterns() const;

private:
    std::vector<Device> devices_;
    int64_t shardCount_;
    std::map<std::string, Split> plan_;
    std::set<std::string> used_;
};

/// A JSON object from patterns to transformers' style names.
std::map<std::string, std::string> readPlan(const std::string& file);

/// `count` things dealt in order to `parts` parts, each thing `unit` wide.
std::vector<Range> deal(int64_t count, int64_t parts, int64_t unit = 1);

}  // namespace genscope
