#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/base/error.h"
#include "core/trace/records.h"

/// The deliberate mistakes that a target can be asked to make.
namespace genscope {

/// A kind of bug that real generation loops have had.
struct Fault {
    const char* name;
    const char* whatGoesWrong;
    const char* caughtBy;
    const char* dormantWith;
};

const std::vector<Fault>& allFaults();
/// Throws `InputError`, with the list, for an unknown name.
const Fault& faultNamed(const std::string& name);

/// A change by hand to one step, written as "hide-key slot=3".
class Edit {
public:
    struct Parameter {
        const char* name;
        const char* help;
        const char* usual;  // empty if it must be given
    };
    struct Kind {
        const char* name;
        const char* help;
        std::vector<Parameter> parameters;
        bool lasts = false;        // it is made at every later step of its branch too
        bool takesValues = false;  // from the file that `from` names, unless they are handed to it
    };
    static const std::vector<Kind>& kinds();

    /// Throws `InputError` unless the text names a kind and gives its parameters.
    Edit(std::string text, FloatArray values = {});
    Edit(const char* text) : Edit(std::string(text)) {}

    const std::string& text() const { return text_; }
    const Kind& kind() const { return *kind_; }
    const std::string& word(const std::string& name) const { return parameters_.at(name); }
    const std::map<std::string, std::string>& parameters() const { return parameters_; }
    const FloatArray& values() const { return *values_; }
    int64_t number(const std::string& name) const;
    double factor(const std::string& name) const;
    /// One of `count`; a negative value counts from the end.
    int64_t index(const std::string& name, int64_t count) const;
    [[noreturn]] void refuse(const std::string& cause) const { throw InputError(text_, cause); }

private:
    std::string text_;
    const Kind* kind_ = nullptr;
    std::map<std::string, std::string> parameters_;
    std::shared_ptr<const FloatArray> values_;
};

struct Tampering {
    std::string fault;
    std::vector<Edit> edits;

    /// As that step was taken.
    static Tampering of(const StepRecord& step);
    void noteIn(StepRecord& step) const;
    /// After a step, only the edits that last are left.
    void dropFinished();
};

}  // namespace genscope
