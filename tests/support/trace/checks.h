#pragma once

#include <QTest>

#include "core/base/scratch.h"
#include "core/check/checker.h"

/// What tests of the trace half need. None of it links LibTorch.
namespace genscope::test {

/// One of the traces in tests/core/trace/samples.
Path sample(const std::string& name);

/// "position-count@1 step-failed@1<position-count": each finding's rule, its step, and what it follows.
QString summaryOf(const Verdict& verdict);

/// The message of the `InputError` that `work` throws; empty if it throws none.
QString refusalOf(const std::function<void()>& work);

}  // namespace genscope::test

#define QVERIFY_HOLDS(text, part)                                                                                   \
    do {                                                                                                            \
        const QString& heldText = (text);                                                                           \
        QVERIFY2(heldText.contains(part), qPrintable(QString("\"%1\" lacks \"%2\"").arg(heldText, QString(part)))); \
    } while (false)
