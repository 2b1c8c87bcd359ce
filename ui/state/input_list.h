#pragma once

#include <QObject>
#include <QUndoStack>

#include "core/trace/records.h"

namespace genscope::ui {

/// The segments of input that the next step will feed. Every edit can be undone.
class InputList : public QObject {
    Q_OBJECT

public:
    using Entries = std::vector<std::shared_ptr<const Segment>>;

    /// In order of row.
    const Entries& entries() const { return entries_; }
    std::vector<Segment> segments() const;

    /// Takes the place of a sample, which is only there to be tried. A system turn goes before the other turns.
    void add(Segment segment);
    void change(const QString& what, Entries entries);

    /// Starts afresh, with nothing to undo.
    void reset(const std::vector<Segment>& segments, bool isSample = false);
    bool isSample() const { return sample_ && entries_ == Entries{sample_}; }

    /// Forgets those that a step has taken.
    void markFed(const Entries& fed);

    QUndoStack& undoStack() { return undoStack_; }

Q_SIGNALS:
    void changed();

private:
    class Change;

    Entries entries_;
    std::shared_ptr<const Segment> sample_;
    QUndoStack undoStack_;
};

}  // namespace genscope::ui
