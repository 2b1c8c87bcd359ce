#include <fmt/format.h>

#include "app/cli/commands.h"
#include "app/cli/output.h"
#include "core/base/strings.h"
#include "core/trace/codec.h"
#include "core/trace/describe.h"

namespace genscope::cli {
namespace {

std::string describeHoldings(const std::vector<Holding>& holdings) {
    std::vector<std::string> parts;
    parts.reserve(holdings.size());
    for (const Holding& holding : holdings) parts.push_back(formatBytes(holding.bytes) + " on " + holding.device);
    return fmt::format("{}", fmt::join(parts, ", "));
}

}  // namespace

int printModel(const ModelInfo& model, bool json) {
    if (json) {
        Json bytes = Json::object();
        for (const Holding& holding : weightsByDevice(model)) bytes[holding.device] = holding.bytes;
        printJson({{"model", Json::parse(codec::encodeInline(model))}, {"weight_bytes", bytes}});
        return kClean;
    }
    printLine(model.name + ": " + describeModel(model));
    std::vector<std::vector<std::string>> table{{"layer", "kind", "weights"},
                                                {"", "embedding", describeHoldings(model.embeddingWeights)}};
    for (size_t layer = 0; layer < model.layers.size(); ++layer) {
        table.push_back(
            {std::to_string(layer), describeKind(model.layers[layer]), describeHoldings(model.layers[layer].weights)});
    }
    table.push_back({"", "head", describeHoldings(model.headWeights)});
    table.push_back({"", "total", describeHoldings(weightsByDevice(model))});
    printTable(table);
    for (const std::string& note : model.notes) printLine(note);
    return kClean;
}

}  // namespace genscope::cli
