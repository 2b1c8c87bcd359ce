#pragma once

#include "ui/panels/panel.h"
#include "ui/state/debugger.h"

namespace genscope::ui {

class Table;

/// The branches as a tree, and under the one on view its bookmarks and notes.
class BranchesPanel : public Panel {
    Q_OBJECT

public:
    explicit BranchesPanel(Debugger& debugger);

protected:
    void present(const Moment& narrowed) override;

private:
    void rename();

    Debugger& debugger_;
    Table* table_;
    std::tuple<std::vector<Branch>, int64_t, std::map<int64_t, std::string>> listed_;
};

}  // namespace genscope::ui
