#pragma once

#include "ui/panels/token_strip.h"

class QLineEdit;

namespace genscope::ui {

/// The text, with its search and its choice of colours.
class TokenPanel : public Panel {
    Q_OBJECT

public:
    explicit TokenPanel(Document& document);

    void startSearch();

protected:
    void present(const Moment& moment) override { strip_->present(moment); }

private:
    TokenStrip* strip_;
    QLineEdit* search_;
};

}  // namespace genscope::ui
