#include "core/ssh/login.h"

#include <regex>
#include <sstream>
#include <thread>

#include <fmt/format.h>
#include <sys/wait.h>

#include "core/base/log.h"
#include "core/base/mapped_file.h"
#include "core/base/shell.h"
#include "core/base/strings.h"
#include "core/target/host.h"

namespace genscope::ssh {
namespace {

constexpr std::string_view kMark = "genscope-relay:";

/// Any login shell reads this the same, since it has no quote, backslash or ! that one would take apart. It says that
/// it is there, and then runs what follows its size.
constexpr const char* kFirstStage =
    R"(import os,sys;os.write(1,b"genscope-"+b"relay:"+bytes([10]));r=sys.stdin.buffer;exec(r.read(int(r.readline()))))";

/// The whole of the user's text is the Python if there is such a file. Otherwise its words are a command.
constexpr const char* kStarter = R"(test -f "$0" -a -x "$0" && exec "$0" -c "$1"; c=$1; shift; exec env "$@" -c "$c")";

std::string withRemoteHome(const std::string& word) {
    return word.starts_with("~/") ? std::string(kHomeInWord) + word.substr(1) : word;
}

Launch sshTo(const Address& address, const PromptDesk& desk, const std::shared_ptr<Console>& console) {
    // ssh puts the name into the commands of a user's configuration, which a shell runs.
    static const std::regex kName(R"([\w\[][\w.@:%+/\[\]-]*)");
    if (!std::regex_match(address.host, kName))
        throw InputError(address.host, "expected a host as ssh takes it, such as gpu1 or me@gpu1.example.org");
    const Path program = findProgram(*thisMachine(), "ssh");
    if (program.empty()) throw InputError("ssh", "it is not on the PATH. Install OpenSSH's client");
    const std::string python = address.python.empty() ? "python3" : address.python;
    std::vector<std::string> words{"exec", "sh", "-c", kStarter, withRemoteHome(python), kFirstStage};
    std::ranges::transform(splitCommand(python), std::back_inserter(words), withRemoteHome);
    // A configuration that is meant for a shell may ask for a terminal, ports or a command of its own. A master
    // that exists is used, but this ssh must not become one, since it ends with genscope.
    return {.program = program,
            .arguments = {"-T", "-x", "-o", "ClearAllForwardings=yes", "-o", "RemoteCommand=none", "-o",
                          "ControlMaster=no", "--", address.host, joinCommand(words)},
            .console = console,
            .variables = desk.variables()};
}

/// The text of each file, by its path in the package.
Json packageFiles() {
    const Path package = thisMachine()->surroundings().package;
    Json files = Json::object();
    for (const auto& entry : std::filesystem::recursive_directory_iterator(package)) {
        const Path name = entry.path().lexically_relative(package);
        const Path kind = name.extension();
        if ((kind == ".py" || kind == ".sql" || kind == ".txt") && *name.begin() != "bin" && entry.file_size() > 0)
            files[name] = MappedFile(entry.path()).bytes();
    }
    return files;
}

}  // namespace

Login::Login(const Address& address, const Prompter& prompter, std::chrono::seconds patience, const Progress& progress)
    : host_(address.host), ssh_(sshTo(address, desk_, console_), LocalProcess::ChannelAt::StandardStreams) {
    try {
        const Json files = packageFiles();
        const std::string package = dumpJson(files);
        const std::string secondStage = files.at("remote/bootstrap.py");
        channel().setPatience(patience);
        awaitMark(prompter, progress);
        channel().write(fmt::format("{}\n{}{}-{:016x} {}\n", secondStage.size(), secondStage, GENSCOPE_VERSION,
                                    std::hash<std::string>()(package), patience.count()));
        if (awaitMark(prompter, progress) == "send") channel().write(package + "\n");
        awaitBytes(prompter, progress);
        std::optional<Message> first = channel().receive();
        if (!first) fail();
        greeting_ = std::move(*first);
        // The login's banner is no part of why it ends.
        console_->takeOutput();
        said_.clear();
    } catch (...) {
        end({});
        throw;
    }
}

Login::~Login() {
    end({});
}

void Login::awaitBytes(const Prompter& prompter, const Progress& progress) {
    constexpr int kMillisecondsBetweenLooks = 20;
    const Prompter nobody = [this](const Prompt& prompt, const Progress&) -> std::string {
        if (prompt.kind == Prompt::Kind::Notice) return "";
        const std::string asked = prompt.text.substr(0, prompt.text.find('\n'));
        throw InputError(host_,
                         fmt::format("ssh asks \"{}\", and there is no terminal to answer on. Log in once with ssh "
                                     "itself, and give it a key that needs no password",
                                     asked));
    };
    while (!channel().isReady(kMillisecondsBetweenLooks)) {
        report(progress, 0, 1);
        desk_.answerOne(prompter ? prompter : nobody, progress);
        // Such as a launcher's word that it waits for a GPU.
        const std::string news = console_->takeOutput();
        std::istringstream lines(news);
        for (std::string line; std::getline(lines, line);) log::info(host_ + ": " + line.substr(0, line.find('\r')));
        said_ += news;
    }
}

std::string Login::awaitMark(const Prompter& prompter, const Progress& progress) {
    constexpr size_t kLongestLine = 4096;
    for (std::string line;;) {
        char byte = 0;
        awaitBytes(prompter, progress);
        if (!channel().read(&byte, 1)) fail();
        if (line.size() > kLongestLine) line.erase(0, kLongestLine / 2);
        if (byte != '\n') {
            line += byte;
            continue;
        }
        const size_t mark = line.find(kMark);
        if (mark == std::string::npos) line.clear();
        if (line.ends_with('\r'))
            throw InputError(host_,
                             "its launcher gives Python a terminal, which garbles the data. Leave out -t or --pty");
        if (mark != std::string::npos) return line.substr(mark + kMark.size());
    }
}

std::string Login::end(std::chrono::milliseconds patience) {
    constexpr size_t kMostLines = 3;
    constexpr size_t kLongest = 300;
    for (const auto last = std::chrono::steady_clock::now() + patience; !ssh_.status();) {
        if (std::chrono::steady_clock::now() >= last) ssh_.kill();
        std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
    std::istringstream all(said_ += console_->drain());
    std::vector<std::string> lines;
    for (std::string line; std::getline(all, line);) {
        line = line.substr(0, std::min(line.find_last_not_of(". \r") + 1, kLongest));
        if (!line.empty()) addOnce(lines, toUtf8Lossy(line));
    }
    return fmt::format("{}", fmt::join(std::span(lines).last(std::min(lines.size(), kMostLines)), ". "));
}

void Login::fail() {
    constexpr int kOfSshItself = 255;
    constexpr int kNotFound = 127;
    const std::string said = end(std::chrono::seconds(2));
    const int ending = ssh_.status().value_or(0);  // an old glibc's macro takes its address
    const int status = WEXITSTATUS(ending);
    const char* what = status == kOfSshItself ? "ssh could not log in" : "Python did not start there";
    const char* advice =
        status == kNotFound
            ? ". Name the Python by its path there, since a command of ssh's gets a shorter PATH than a shell"
            : "";
    throw InputError(host_, fmt::format("{}{}{}{}", what, said.empty() ? "" : ". ", said, advice));
}

}  // namespace genscope::ssh
