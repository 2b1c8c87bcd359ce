#include "core/report/trim.h"

#include <algorithm>
#include <sstream>

#include <fmt/format.h>

#include "core/report/cut_out.h"

namespace genscope {
namespace {

void keepOnlyTokensOf(const TraceReader& trace, int64_t end, Database& copy) {
    copy.execute("DELETE FROM tokens");
    const std::vector<Request> requests = trace.requests();
    trace.scan({0, end}, [&](const auto& step) {
        std::vector<Request> fresh;
        std::ranges::copy_if(requests, std::back_inserter(fresh),
                             [&](const auto& each) { return each.step == step->step; });
        for (const auto& [id, piece] : piecesOf(trace, *step, fresh))
            copy.execute("INSERT OR IGNORE INTO tokens VALUES (?, ?, ?)", step->model, id, Blob{piece});
        return true;
    });
}

}  // namespace

bool keepOnlyBranch(const TraceReader& trace, int64_t end, Database& copy) {
    bool hasDropped = false;
    std::optional<int64_t> next = trace.branch();
    int64_t limit = end;
    // A branch comes after its parent, so going backwards meets the whole line in turn.
    for (auto branch = trace.branches().rbegin(); branch != trace.branches().rend(); ++branch) {
        const int64_t from = branch->id == next ? limit : 0;
        hasDropped |= copy.query("SELECT 1 FROM steps WHERE branch = ? AND step >= ?", branch->id, from).next();
        for (const char* rows : {"attachments WHERE step_id", "details WHERE id"}) {
            copy.execute(fmt::format("DELETE FROM {} IN (SELECT id FROM steps WHERE branch = ? AND step >= ?)", rows),
                         branch->id, from);
        }
        for (const std::string_view table : {"steps", "segments", "requests"}) {
            if (table != "requests" || trace.formatVersion() > 1)
                copy.execute(fmt::format("DELETE FROM {} WHERE branch = ? AND step >= ?", table), branch->id, from);
        }
        if (branch->id != next) {
            copy.execute("DELETE FROM branches WHERE id = ?", branch->id);
            continue;
        }
        next = branch->parent;
        limit = std::min(limit, branch->firstStep);
    }
    if (hasDropped) keepOnlyTokensOf(trace, end, copy);
    return hasDropped;
}

std::string excerptOf(const SessionInfo& session, const std::string& source) {
    constexpr int64_t kLinesAround = 2;
    std::vector<std::string> lines;
    std::istringstream script(session.script);
    for (std::string line; std::getline(script, line);) lines.push_back(line);
    for (int64_t at = 0; at < std::ssize(lines); ++at) {
        const size_t indent = lines[at].find_first_not_of(" \t");
        if (indent == std::string::npos) continue;
        const std::string text = lines[at].substr(indent, lines[at].find_last_not_of(" \t\r") + 1 - indent);
        if (!source.ends_with(fmt::format(":{}: {}", at + 1, text))) continue;
        const int64_t first = std::max<int64_t>(at - kLinesAround, 0);
        const int64_t last = std::min(at + kLinesAround, std::ssize(lines) - 1);
        return fmt::format("{}{}\n", std::string(first, '\n'),
                           fmt::join(std::span(lines).subspan(first, last + 1 - first), "\n"));
    }
    return "";
}

}  // namespace genscope
