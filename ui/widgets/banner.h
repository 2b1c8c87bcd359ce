#pragma once

#include <QFrame>

class QHBoxLayout;
class QLabel;

namespace genscope::ui {

/// A message across the top of the window. It blocks nothing, and stays until it is closed or replaced.
class Banner : public QFrame {
    Q_OBJECT

public:
    struct Button {
        QString text;
        std::function<void()> effect;
        bool closes = true;
    };

    Banner();

    void showError(const QString& message) { present(message, true, {}); }
    void showOffer(const QString& message, const std::vector<Button>& buttons = {}) {
        present(message, false, buttons);
    }
    void dismissError();
    void dismissOffer() { setVisible(isError_ && isVisible()); }
    QString message() const;

protected:
    void paintEvent(QPaintEvent* event) override;

private:
    void present(const QString& message, bool isError, const std::vector<Button>& buttons);

    QLabel* label_;
    QHBoxLayout* buttons_;
    bool isError_ = false;
};

}  // namespace genscope::ui
