#pragma once

#include <QMenu>
#include <QThreadPool>

#include "core/report/report.h"
#include "ui/state/debugger.h"

namespace genscope::ui {

/// Asks for files to open and to write, and remembers them.
class FileCommands : public QObject {
    Q_OBJECT

public:
    using Pictures = Report::Pictures;

    FileCommands(Debugger& debugger, QWidget* window, std::function<Pictures()> takePictures);

    void askForModel();
    void askForAnyFile();
    void askForTrace();
    void askForScript();
    void askForEmbeddings();
    /// For a host, and then for something there.
    void askForHost();
    void browse(const std::shared_ptr<ssh::RemoteHost>& host);
    void askForKey(const QString& file, const QStringList& keys);

    /// Returns whether the user named a file. `done` is called once it is written.
    bool askToExport(const std::function<void()>& done = {});
    void copyReport();

    /// Each is filled when it is about to show.
    void fillRecent(QMenu* menu);
    void fillEarlierSessions(QMenu* menu);
    void fillCachedModels(QMenu* menu);

Q_SIGNALS:
    void announced(const QString& news);

private:
    QString ask(const QString& title, const QString& filter);
    void exportTo(const Path& target, bool redact, const std::function<void()>& done);
    void announceExport(const Path& target, bool hasEveryStep, const std::function<void()>& done);
    /// Makes the report, shows what it holds, and hands it to `use` if the user agrees.
    void offerReport(ReportOptions options, const QString& verb,
                     const std::function<void(std::shared_ptr<const Report>, QString markdown)>& use);

    Debugger& debugger_;
    QWidget* window_;
    std::function<Pictures()> takePictures_;
    QString description_;  // for the reports of this run
    QThreadPool saver_;    // saving the settings waits for the disk
};

}  // namespace genscope::ui
