#include <QRegularExpression>
#include <fstream>

#include <nlohmann/json.hpp>

#include "core/session/verdict.h"
#include "core/trace/codec.h"
#include "tests/support/trace/checks.h"
#include "tests/support/trace/text_trace.h"

namespace genscope::test {
namespace {

const Path kTables = Path(GENSCOPE_TEST_SOURCES) / "core/check/tables";

/// A call of `generate` that feeds three tokens and then two of its own. moc cannot read a raw string.
const Json kSoundRun = Json::parse(
    "{\"steps\": [{\"request\": {}, \"ids\": [[1, 5, 6]], \"chosen\": [7]},"
    "             {\"ids\": [[7]], \"chosen\": [8]}, {\"ids\": [[8]], \"chosen\": [9]}]}");

/// A parser would keep only one of two cases with the same name.
Json readTable(const std::string& rule) {
    std::ifstream file(kTables / (rule + ".json"));
    if (!file) throw std::runtime_error(rule + " has no table");
    std::vector<std::set<std::string>> names;
    return Json::parse(file, [&](int, Json::parse_event_t event, const Json& parsed) {
        if (event == Json::parse_event_t::object_start) names.emplace_back();
        if (event == Json::parse_event_t::object_end) names.pop_back();
        if (event == Json::parse_event_t::key && !names.back().insert(parsed.get<std::string>()).second)
            throw std::runtime_error(rule + " has " + parsed.dump() + " twice");
        return true;
    });
}

Json overlaid(Json base, const Json& changes) {
    for (const auto& [name, value] : changes.items()) {
        if (name == "steps" && value.is_object()) {
            for (const auto& [number, step] : value.items()) base[name].at(std::stoul(number)).update(step);
        } else if (value.is_object()) {
            base[name].update(value);
        } else {
            base[name] = value;
        }
    }
    return base;
}

/// Under the names that a trace stores it with.
Json verdictOfText(Json text) {
    const ScratchFolder folder;
    Ranks traces;
    for (const Json& own : take(text, "ranks", Json::array({Json::object()}))) {
        const Path path = folder.path() / ("run.rank" + std::to_string(traces.size()) + ".gstrace");
        writeTextTrace(overlaid(text, own), path);
        traces.push_back(std::make_shared<TraceReader>(path));
    }
    return Json::parse(codec::encode(RunJudge(traces).verdict()).json);
}

bool holdsNumber(const std::string& message, const Json& number) {
    const QRegularExpression alone(QString("(?<![\\d.])%1(?!\\.?\\d)").arg(number.dump().c_str()));
    return alone.match(QString::fromStdString(message)).hasMatch();
}

bool matches(const Json& found, Json expected, const std::string& rule) {
    bool isAlike = found.at("rule") == take(expected, "rule", rule);
    isAlike &= found.value("step", 0) == take(expected, "step", nullptr);
    isAlike &= found.value("row", 0) == take(expected, "row", 0);
    for (const char* name : {"severity", "layer", "follows"})
        isAlike &= found.value(name, Json()) == take(expected, name, nullptr);
    for (const char* name : {"last_step", "request"}) {
        if (expected.contains(name)) isAlike &= found.value(name, Json()) == take(expected, name, nullptr);
    }
    isAlike &= found.value("proof", "").empty() != take(expected, "proof", false).get<bool>();
    const std::string message =
        found.value("message", "") + " " + found.value("cause", "") + " " + found.value("fix", "");
    for (const Json& number : take(expected, "numbers", Json::array())) isAlike &= holdsNumber(message, number);
    requireAllTaken(expected);
    return isAlike;
}

/// How the verdict differs from what the case expects, or nothing. Throws if the case is malformed.
QString differenceIn(Json text, const std::string& rule) {
    const Json expected = take(text, "finds", Json::array());
    const bool isUnchecked = take(text, "unchecked", false);
    const bool isIncomplete = take(text, "incomplete", false);
    Json verdict = verdictOfText(text);
    // A step that the reader refuses is left out, and would pass for a sound one.
    if (verdict.contains("lost") != isIncomplete) throw std::runtime_error("check what was lost: " + verdict.dump());
    Json found = verdict.value("findings", Json::array());
    for (Json& finding : found) finding.erase("marks");
    const auto isExpected = [&](const Json& finding, const Json& due) { return matches(finding, due, rule); };
    if (!std::ranges::equal(found, expected, isExpected))
        return QString::fromStdString("expected " + expected.dump() + ", found " + found.dump());
    if (verdict["unchecked"].contains(rule) != isUnchecked)
        return QString::fromStdString("the unchecked rules are " + verdict["unchecked"].dump());
    return {};
}

QString refusalOfCase(const Json& text) try {
    differenceIn(overlaid(kSoundRun, text), "input-mutated");
    return {};
} catch (const std::exception& error) {
    return error.what();
}

}  // namespace

/// tables/README.md says how a case is written.
class RulesTest : public QObject {
    Q_OBJECT

private Q_SLOTS:
    void everyRuleHasAPageAndATable() {
        QStringList rules;
        for (const Rule& rule : allRules()) {
            rules << rule.name;
            QVERIFY2(exists(Path(GENSCOPE_TEST_SOURCES) / "../docs/rules" / (std::string(rule.name) + ".md")),
                     rule.name);
        }
        QStringList tables;
        for (const Path& file : std::filesystem::directory_iterator(kTables)) {
            if (file.filename() != "README.md") tables << file.stem().c_str();
        }
        rules.sort();
        tables.sort();
        QCOMPARE(tables, rules);
    }

    void table_data() {
        QTest::addColumn<std::string>("rule");
        QTest::addColumn<std::string>("text");
        for (const Rule& each : allRules()) {
            const std::string rule = each.name;
            QVERIFY_THROWS_NO_EXCEPTION(addCases(rule, readTable(rule)));
        }
    }

    void table() {
        QFETCH(const std::string, rule);
        QFETCH(const std::string, text);
        Json given = Json::parse(text);
        const std::string gap = take(given, "known_gap", "");
        QString difference;
        QVERIFY_THROWS_NO_EXCEPTION(difference = differenceIn(given, rule));
        if (!gap.empty()) QEXPECT_FAIL("", gap.c_str(), Abort);
        QVERIFY2(difference.isEmpty(), qPrintable(difference));
    }

    void aMisspeltNameIsRefused_data() {
        QTest::addColumn<QString>("path");
        for (const char* path :
             {"/oops", "/session/oops", "/model/oops", "/model/tokens~1oops", "/steps/0/oops", "/steps/0/request/oops",
              "/steps/1/layers~1*~1shards~10~1kv~1oops", "/steps/1/reference_output/oops", "/steps/1/dropout/oops"})
            QTest::newRow(path) << path;
    }

    void aMisspeltNameIsRefused() {
        QFETCH(const QString, path);
        for (const Json& value : {Json(1), Json(false), Json()}) {
            Json text{{"steps", Json::object()}};
            text[Json::json_pointer(path.toStdString())] = value;
            QVERIFY_HOLDS(refusalOfCase(text), "oops");
        }
    }

private:
    static void addCases(const std::string& rule, Json table) {
        const Json base = overlaid(kSoundRun, take(table, "base", Json::object()));
        const auto isOwn = [&](const Json& finding) { return finding.value("rule", rule) == rule; };
        for (const std::string kind : {"faulty", "sound"}) {
            const Json cases = take(table, kind, Json::object());
            // A conversion's faults lie in files, which tests/app/test_gguf.py makes.
            if (kind == "faulty" && rule == "conversion") continue;
            if (std::ranges::all_of(cases, [](const Json& each) { return each.contains("known_gap"); }))
                throw std::runtime_error(rule + " has no " + kind + " case");
            for (const auto& [name, changes] : cases.items()) {
                const Json text = overlaid(base, changes);
                const Json finds = text.value("finds", Json::array());
                if (kind == "faulty" ? std::ranges::none_of(finds, isOwn) : !finds.empty())
                    throw std::runtime_error(rule + ": \"" + name + "\" does not expect what a " + kind + " case must");
                QTest::addRow("%s: %s", rule.c_str(), name.c_str()) << rule << text.dump();
            }
        }
        requireAllTaken(table);
    }
};

}  // namespace genscope::test

QTEST_GUILESS_MAIN(genscope::test::RulesTest)
#include "rules_test.moc"
