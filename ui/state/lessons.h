#pragma once

#include "ui/state/debugger.h"

namespace genscope::ui {

/// A fault, set up on a built-in model so that it bites.
struct Lesson {
    enum class Input : std::uint8_t { Text, OneRow, Prefix, Padded, SecondTurn };

    const char* fault;
    const char* title;
    const char* model;  // under resources/lessons; empty for the demo
    Input input;
    RunOptions run;
    LoadOptions load;
    const char* text;
};

const std::vector<Lesson>& allLessons();
/// The heading that it is listed under.
const char* groupOf(const Lesson& lesson);

/// A recording of a real inference server with a bug, since genscope's own loop serves no requests.
struct ServerLesson {
    const char* title;
    const char* text;
    Path trace;
};
ServerLesson serverLesson();

/// A plan that leaves attention whole, under which a cache sized by the device count is wrong.
std::map<std::string, std::string> mlpsOnlyPlan();

/// Runs the lesson as a new session: branch 0 fixed and branch 1 broken. `done` is called with the broken one on view.
void openLesson(Debugger& debugger, const Lesson& lesson, std::function<void()> done);

}  // namespace genscope::ui
