#pragma once

class QMainWindow;

namespace genscope::ui {

/// Lists every action of the window's menus and of its panels, narrows them as the user types, and triggers one.
void askForCommand(QMainWindow* window);

}  // namespace genscope::ui
