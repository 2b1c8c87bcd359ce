#pragma once

class QString;
class QWidget;

namespace genscope::ui {

/// Shows a page of the manual that is installed with the program, such as "docs/tour.md", in a window of its own.
void showManual(const QString& page, QWidget* parent);

}  // namespace genscope::ui
