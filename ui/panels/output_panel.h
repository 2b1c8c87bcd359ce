#pragma once

#include <QStringDecoder>
#include <QWidget>

#include "ui/state/debugger.h"

class QLineEdit;
class QPlainTextEdit;

namespace genscope::ui {

/// What the program prints, and a line for what it reads.
class OutputPanel : public QWidget {
    Q_OBJECT

public:
    explicit OutputPanel(Debugger& debugger);

private:
    void takeOutput();
    void append(QString text);
    void send();

    Debugger& debugger_;
    std::shared_ptr<Console> console_;
    QStringDecoder decoder_{QStringDecoder::Utf8};
    bool overwrites_ = false;  // a carriage return came last
    QPlainTextEdit* text_;
    QLineEdit* typed_;
};

}  // namespace genscope::ui
