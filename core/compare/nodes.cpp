#include "core/compare/nodes.h"

#include <algorithm>

#include <fmt/format.h>

namespace genscope {
namespace {

/// As ggml spells it.
std::string opOf(const Operation& node) {
    std::string name = node.name;
    std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::toupper(letter); });
    return name;
}

std::string describeNode(const Operation& node) {
    return fmt::format("{} {}{}, on the backend {}", opOf(node), node.node,
                       node.scalars.empty() ? "" : fmt::format(" ({})", fmt::join(node.scalars, ", ")), node.backend);
}

std::vector<std::string> onlyIn(const Operation& own, const Operation& other) {
    std::vector<std::string> arguments;
    for (const auto list : {&Operation::scalars, &Operation::follows}) {
        std::ranges::copy_if(own.*list, std::back_inserter(arguments),
                             [&](const std::string& each) { return std::ranges::count(other.*list, each) == 0; });
    }
    if (own.backend != other.backend) arguments.push_back("the backend " + own.backend);
    return arguments;
}

/// The frontier forgives a result that is a multiple of the right one. In a graph, only SCALE has reason to be that.
Frontier::Index earliestUnmatched(const Frontier& graph, Frontier::Index index) {
    for (Frontier::Index input : graph.dataInputs(index)) {
        while (graph[input].name == "scale" && !graph[input].inputs.empty()) input = graph[input].inputs[0];
        if (!graph[input].name.empty() && !graph.isMatched(input)) return earliestUnmatched(graph, input);
    }
    return index;
}

}  // namespace

std::optional<OperationCause> explainNodes(const OperationSlice& a, const OperationSlice& b, Tolerances tolerances) {
    const Frontier graph(b, a, tolerances, false);
    const std::vector<Frontier::Index> frontier = graph.onInput();
    if (frontier.empty() || graph[frontier[0]].name.empty() || graph.isMatched(frontier[0])) return std::nullopt;
    const Operation& node = graph[earliestUnmatched(graph, frontier[0])];
    OperationCause found{.facts = fmt::format("The first node of the layer that differs is {}.", describeNode(node))};
    if (!node.follows.empty())
        found.facts +=
            fmt::format(" It follows {}, whose own result was not compared.", fmt::join(node.follows, " and "));
    const auto twin = std::ranges::find_if(
        a.operations, [&](const Operation& each) { return each.node == node.node && each.name == node.name; });
    if (twin == a.operations.end()) return found;
    const std::vector<std::string> ours = onlyIn(node, *twin);
    const std::vector<std::string> theirs = onlyIn(*twin, node);
    if (!ours.empty() && !theirs.empty())
        found.cause = fmt::format("It has {}, where the first run's has {}.", fmt::join(ours, " and "),
                                  fmt::join(theirs, " and "));
    return found;
}

}  // namespace genscope
