#pragma once

#include "core/base/json.h"
#include "core/trace/reader.h"

/// From a trace's rows to checked records, for the reader's own files.
namespace genscope {

/// Gives the path back, or says why the file is no trace.
Path requireTrace(const Path& path);

/// Runs `read`, and blames the file for whatever it throws.
template <typename Read>
auto guarded(const Path& path, Read read) {
    try {
        return read();
    } catch (const std::bad_alloc&) {
        throw;
    } catch (const Cancelled&) {
        throw;
    } catch (const std::exception& error) {
        if (std::string_view(error.what()).starts_with(path.string() + ": ")) throw;
        throw InputError(path, "the trace is damaged: " + jsonCause(error));
    }
}

/// `before` is the step before, which format 1 needs.
std::shared_ptr<const StepRecord> decodeRecord(std::string_view info, std::string_view floats, int64_t version,
                                               const SessionInfo& session, const ModelInfo& model,
                                               const StepOutline& outline, const StepOutline* before);
std::shared_ptr<const StepRecord> loadRecord(const Database& database, int64_t version, const SessionInfo& session,
                                             const ModelInfo& model, const StepOutline& outline,
                                             const StepOutline* before);
/// The whole step, if there is no request.
std::shared_ptr<const StepRecord> cutTo(std::optional<int64_t> request, std::shared_ptr<const StepRecord> step);

}  // namespace genscope
