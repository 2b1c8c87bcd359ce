#pragma once

// The records have a field called `slots`, so Qt's keywords are off. QCustomPlot's header needs two of them.
#include <QtCore/qforeach.h>
#include <QtCore/qobjectdefs.h>
#define signals Q_SIGNALS
#define foreach Q_FOREACH
#include <qcustomplot.h>
#undef foreach
#undef signals
