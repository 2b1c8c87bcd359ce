#include "tests/support/fixtures.h"

#include <cmath>

#include "core/io/safetensors.h"

namespace genscope::test {
namespace {

RunOptions brief(RunOptions options) {
    if (options.maxNewTokens == RunOptions().maxNewTokens) options.maxNewTokens = 6;
    options.ignoreEos = true;
    return options;
}

LoadOptions onHost(LoadOptions options) {
    if (options.devices.empty() && options.tp == 1) options.devices = {"cpu:0"};
    return options;
}

}  // namespace

Path fixture(const std::string& name) {
    return Path(GENSCOPE_FIXTURES) / name;
}

std::string checkpoint(const std::string& name) {
    return name.empty() ? "" : fixture("checkpoints/" + name);
}

std::vector<std::string> checkpointNames() {
    std::vector<std::string> names;
    for (const auto& entry : std::filesystem::directory_iterator(fixture("checkpoints"))) {
        if (entry.path().extension() == ".answers") names.push_back(entry.path().stem());
    }
    std::ranges::sort(names);
    return names;
}

void addFamilies() {
    QTest::addColumn<QString>("name");
    for (const std::string& name : checkpointNames()) QTest::newRow(name.c_str()) << QString::fromStdString(name);
}

std::string bytesOf(const Path& file) {
    return std::string(MappedFile(file).bytes());
}

Answers::Answers(const std::string& checkpointName) {
    const StoredTensors stored = readSafetensors(MappedFile(checkpoint(checkpointName) + ".answers"));
    const auto read = [&](const char* key) { return FloatArray{stored.at(key).shape, stored.at(key).toFloats()}; };
    ids_ = read("ids");
    rows_ = read("rows");
    logits_ = read("logits");
}

std::span<const float> Answers::logits(int64_t row, int64_t position) const {
    return std::span(logits_.values).subspan((row * length() + position) * logits_.shape[2], logits_.shape[2]);
}

Segment Answers::ids(int64_t row, Range positions, int64_t intoRow) const {
    Segment segment{.row = intoRow};
    for (int64_t position = positions.begin; position < positions.end; ++position)
        segment.ids.push_back(id(row, position));
    return segment;
}

Segment Answers::embeddings(int64_t row, Range positions, int64_t intoRow) const {
    const int64_t width = rows_.shape[2];
    const auto first = rows_.values.begin() + (row * length() + positions.begin) * width;
    return {.kind = Segment::Kind::Embeddings,
            .row = intoRow,
            .embeddings = {{positions.size(), width}, {first, first + positions.size() * width}}};
}

float largestDifference(std::span<const float> a, std::span<const float> b) {
    float largest = a.size() == b.size() ? 0 : HUGE_VALF;
    for (size_t index = 0; index < std::min(a.size(), b.size()); ++index) {
        const float difference = std::abs(a[index] - b[index]);
        largest = std::isnan(difference) ? HUGE_VALF : std::max(largest, difference);
    }
    return largest;
}

Run::Run(const std::string& model, std::vector<Segment> inputs, RunOptions options, const LoadOptions& load,
         const Tampering& tampering)
    : session(loadModel(checkpoint(model), onHost(load)), brief(std::move(options)), path, int64_t{1} << 20) {
    session.loop().append(std::move(inputs));
    for (bool failed = false; !failed && !session.loop().finished();) {
        const StepResult result = session.step(tampering);
        failed = result.record.failed;
        if (result.record.choseAny()) std::ranges::copy(result.logits, std::back_inserter(logits));
    }
}

}  // namespace genscope::test
