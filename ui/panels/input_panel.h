#pragma once

#include "core/charts/chart.h"
#include "ui/panels/panel.h"
#include "ui/state/debugger.h"

class QComboBox;
class QGridLayout;
class QListWidget;
class QMenu;
class QToolButton;

namespace genscope::ui {

class SettingsNotice;
class TypingField;

/// What has been fed, and the segments of text, ids and embeddings that the next step will feed, as chat turns or
/// plain.
class InputPanel : public Panel {
    Q_OBJECT

public:
    InputPanel(Debugger& debugger, QAction* addEmbeddings);

    void startTyping();
    bool isSettled() const override { return !reader_.isBusy(); }

Q_SIGNALS:
    void failed(const QString& message);
    void embeddingsActivated(int entry);

protected:
    void present(const Moment& moment) override;

private:
    void rebuild();
    void addTyped(Segment::Kind kind, bool inNewRow);
    void addEntryActions();
    void addRoles();
    void readModel();
    void offerChat(bool offers);
    void showPrompt();
    void replaceEntry(const std::shared_ptr<const Segment>& old, const Segment& segment);
    void takeOrder();
    void editEntry(int entry);
    void moveEntry(int entry, int by);
    int currentEntry() const;

    Debugger& debugger_;
    QListWidget* list_;
    SettingsNotice* notice_;
    TypingField* typed_;
    QComboBox* role_;
    QAction* roleAction_ = nullptr;
    QToolButton* add_;
    QGridLayout* controls_;
    std::vector<std::pair<int64_t, QString>> fed_;  // the step before which each was appended, and its text
    std::vector<Ink> fedInks_;
    std::weak_ptr<const TraceReader> fedFrom_;
    int64_t stepsRead_ = 0;
    int64_t stepShown_ = -1;
    std::string modelRead_;  // the folder that the offers of chat and of settings are for
    Worker reader_;
};

}  // namespace genscope::ui
