#include "ui/state/lessons.h"

#include "core/check/checker.h"
#include "core/io/embeddings.h"
#include "core/io/model_folder.h"

namespace genscope::ui {
namespace {

constexpr int64_t kNewTokens = 14;

Segment text(const char* words, int64_t row = 0) {
    return {.kind = Segment::Kind::Text, .row = row, .text = words};
}

std::vector<Segment> inputsOf(const Lesson& lesson, const ModelInfo& model) {
    const auto prompt = [&](const char* file) { return readEmbeddings({demoModelFolder() / file}, model.width); };
    const char* const opening = "Once upon a time, Mia went to the kitchen.";
    switch (lesson.input) {
        case Lesson::Input::OneRow: return {prompt("sea.npy")};
        case Lesson::Input::Prefix: return {prompt("space.npy"), text("Once upon a time,")};
        case Lesson::Input::Padded: return {text(opening), text("One morning,", 1)};
        default: return {text(opening)};
    }
}

Place runBoth(LiveSession& live, const Lesson& lesson, const RunOptions& options, const Progress& progress) {
    const auto carryOn = [](Place) { return true; };
    Advance request{.inputs = inputsOf(lesson, live.target()->info().model), .options = options, .once = false};
    if (lesson.input == Lesson::Input::SecondTurn) {
        request.options.maxNewTokens = 6;
        live.advance(request, progress, carryOn);
        request = {.from = live.place(), .inputs = {text(" She found a")}, .options = options, .once = false};
    }
    live.advance(request, progress, carryOn);
    request.tampering.fault = request.label = lesson.fault;
    live.advance(request, progress, carryOn);
    live.markDisposable(true);
    return live.place();
}

}  // namespace

std::map<std::string, std::string> mlpsOnlyPlan() {
    return {{"up_proj", "colwise"}, {"down_proj", "rowwise"}};
}

const std::vector<Lesson>& allLessons() {
    using enum Lesson::Input;
    static const RunOptions chunked{.prefillChunk = 6};
    static const LoadOptions split{.devices = {"cpu:0", "cpu:1"}};
    static const LoadOptions mlpsOnly{.devices = {"cpu:0", "cpu:1"}, .tp = 2, .tpPlan = mlpsOnlyPlan()};
    static const std::vector<Lesson> lessons{
        {"refeed-single-embedding",
         "A One-Row Prefix Is Fed Again and Again",
         "",
         OneRow,
         {},
         {},
         "The prefix is one embedding row, so every decode step looks like prefill to the loop. In Tokens, E0 is fed "
         "again and again, and each chosen token is struck out because it is never fed. The fixed branch feeds the "
         "last token, and tells a story about the sea."},
        {"prefill-positions-from-ids",
         "Positions Leave Out the Embeddings",
         "",
         Prefix,
         {},
         {},
         "Eight embedding rows come before five tokens, but the positions are counted from the tokens alone. In Cache "
         "positions, the dashed outline shows the 13 slots that were expected, beside the 5 that were given. The "
         "exception comes later, from a mask that is built for the wrong count."},
        {"full-positions-on-decode",
         "One Token Is Given Every Position",
         "",
         Text,
         {},
         {},
         "Step 1 feeds one token, but is given the positions of the whole sequence. Cache positions shows a full line "
         "where one cell was expected. The cache is rolled back, so you can set Fault to none and press Step."},
        {"nested-mask-on-host",
         "A Mask Is Left on the Host",
         "tiny-gemma3",
         Text,
         {},
         split,
         "The layers are split over two devices, and the masks are passed in a dict keyed by layer type. In Placement, "
         "layer 1's mask is still in the host's lane, and the outline shows where it should be. On the fixed branch, "
         "an arrow shows it being copied across."},
        {"cache-heads-ignore-plan",
         "The Cache Is Sized for the Wrong Shard",
         "",
         Text,
         {.cache = "static"},
         mlpsOnly,
         "This plan shards only the MLPs, so k_proj gives both KV heads on each device. The static cache was made "
         "early with half of them: point at layer 3's cache in Placement to compare the shapes. On the fixed branch, "
         "the cache takes its shape from the keys."},
        {"unsliced-restart",
         "A Second Turn Feeds the Whole Conversation",
         "",
         SecondTurn,
         {},
         {},
         "A second turn continues from a filled cache, but the loop passes the whole conversation again. Cache "
         "positions shows a long write where the outline allows four slots, and Tokens shows the story twice. No "
         "exception is raised, so the only symptom is wrong output."},
        {"slice-wrong-axis",
         "M-RoPE Positions Are Cut on the Wrong Axis",
         "tiny-qwen3-vl",
         Text,
         {},
         {},
         "This model's positions have three axes, [3, rows, length], and the loop cuts the second where it should cut "
         "the last. Prefill works, because nothing needs to be cut. At step 1 the Inspector shows every position so "
         "far beside a single token."},
        {"inputs-mutated-in-place",
         "A Step Changes Its Caller's Positions",
         "tiny-gpt2",
         Text,
         {},
         {},
         "Each step adds one to its caller's positions, in place. The Inspector marks position_ids as changed by the "
         "step. The loop then increments them again, so in Cache positions the numbers go up by two."},
        {"decode-shape-frozen",
         "A Warm-Up Freezes Mamba's Shape",
         "",
         Text,
         {},
         {},
         "A warm-up has fixed the SSM's metadata at one position a step. The first real prefill is longer, and fails "
         "in the first Mamba layer. In Masks, the recurrent mask covers one slot of all those fed."},
        {"positions-count-padding",
         "Positions Count the Padding",
         "tiny-gpt2",
         Padded,
         {},
         {},
         "Row 1 is short, so it is padded on the left, and its positions count that padding. In Cache positions its "
         "first real token does not have position 0, which a model with learned positions relies on. Compare shows "
         "that row 0 is untouched (Alt+PgUp)."},
        {"mask-aligned-top-left",
         "A Chunk's Mask Ignores the Cache",
         "tiny-gpt2",
         Text,
         chunked,
         {},
         "The prompt is fed in chunks, and the second chunk's causal triangle starts at key 0, as if the cache were "
         "empty. In Masks, the orange band marks the keys that each query should see but does not. One long prefill "
         "would hide this bug."},
        {"window-off-by-one",
         "The Sliding Window Is One Key Too Wide",
         "tiny-gemma3",
         Text,
         {},
         {},
         "Layer 0 slides over 4 keys, but its mask lets each query see 5. In Masks, the extra key is the orange "
         "diagonal just outside the dashed band. The text may still read well, so look at Compare to see the numbers "
         "diverge."},
        {"state-dropped-between-chunks",
         "The SSM State Is Lost Between Chunks",
         "",
         Text,
         chunked,
         {},
         "The prompt is fed in chunks, and the scan starts each from zero. In SSM state, the change at step 1 equals "
         "the whole norm, since nothing was carried over. The attention layers still see everything, so the damage is "
         "subtle."},
        {"padding-enters-state",
         "Padding Enters the SSM State",
         "",
         Padded,
         {},
         {},
         "Row 1 is padded on the left, and the padding mask reaches only the attention layers. In Masks, the recurrent "
         "pane shows the padding entering the state, where it stays for good. Compare shows that this row diverges "
         "from the fixed branch at its first position."},
        {"embeddings-never-injected",
         "Placeholders Are Never Replaced",
         "",
         Prefix,
         {},
         {},
         "The ids hold a placeholder for each of eight embedding rows, and nothing puts the rows in. Requests lists "
         "the rows that were asked for, and Tokens shows what was fed in their place. The fixed branch tells a story "
         "about space."},
        {"new-turn-taken-for-decode",
         "A New Turn Is Taken for a Decode Step",
         "",
         SecondTurn,
         {},
         {},
         "A second turn continues from a filled cache, and the loop mistakes it for a decode step. Requests shows the "
         "whole prompt, and Tokens shows that only its last word was fed. Cache positions has one slot where four were "
         "expected."},
        {"padding-mask-only-at-prefill",
         "The Padding Mask Is Dropped After Prefill",
         "tiny-gpt2",
         Padded,
         {},
         {},
         "Row 1 is padded on the left, and only the first step is given the mask. In Masks, each later query of that "
         "row sees the padding, in orange. Its first token is right, and all the others are wrong."},
        {"eos-never-tested",
         "Generation Runs Past Its End",
         "",
         Text,
         {.maxNewTokens = 120},
         {},
         "The story ends, and the loop never checks whether it chose the EOS token. Tokens shows a second story after "
         "the EOS, and Requests says that only the limit stopped it. The fixed branch stops at the EOS."},
        {"temperature-dropped",
         "The Temperature Never Reaches the Sampler",
         "",
         Text,
         {.sampling = {.temperature = 0.2}},
         {},
         "The request asks for a temperature of 0.2, and the sampler never gets it. In Next token, each token is "
         "sampled with its unscaled probability. On the fixed branch, the likeliest token gets nearly all the "
         "probability."},
    };
    return lessons;
}

const char* groupOf(const Lesson& lesson) {
    const std::string_view rule = faultNamed(lesson.fault).caughtBy;
    if (lesson.input == Lesson::Input::OneRow || lesson.input == Lesson::Input::Prefix) return "&Embedding Prefixes";
    if (lesson.load.devices.size() > 1) return "&Devices and Shards";
    if (lesson.input == Lesson::Input::SecondTurn) return "Second &Turns";
    if (rule == "state-continuity" || rule == "frozen-shape") return "&Recurrent State";
    if (rule.starts_with("mask")) return "&Masks and Padding";
    return rule == "stop-condition" || rule == "generation-settings" ? "&Sampling and Stopping" : "&Positions";
}

ServerLesson serverLesson() {
    return {"A Server Hands Out a Stale State Slot",
            "This is a recording of vLLM with a deliberate bug: the state of a new request is not reset. In Blocks, "
            "the orange cell is a request that reads the state left by an earlier request. Click a lane in Lanes to "
            "see one request alone.",
            demoModelFolder().parent_path() / "lessons" / "server" / "stale-state-slot.gstrace"};
}

void openLesson(Debugger& debugger, const Lesson& lesson, std::function<void()> done) {
    RunOptions options = lesson.run;
    if (options.maxNewTokens == RunOptions().maxNewTokens) options.maxNewTokens = kNewTokens;
    LoadOptions load = lesson.load;
    if (load.devices.empty()) load.devices = {"cpu:0"};
    const std::string model =
        *lesson.model == 0 ? "" : (demoModelFolder().parent_path() / "lessons" / lesson.model).string();
    debugger.openBorrowing(model, load, options);
    debugger.whenLive([&debugger, &lesson, options, done = std::move(done)] {
        debugger.inputs().reset({});
        debugger.withSession(
            QObject::tr("Running the lesson"),
            [=, &debugger, &lesson](LiveSession& live, const Progress& progress) -> Worker::Completion {
                const auto trace =
                    std::make_shared<TraceReader>(live.path(), runBoth(live, lesson, options, progress).branch);
                return [=, &debugger, verdict = checkTrace(*trace)] {
                    debugger.stepper().adoptFaultOf(*trace);
                    debugger.document().show(trace, 0);
                    if (!verdict.findings.empty()) debugger.document().select(verdict.findings.front());
                    done();
                };
            });
    });
}

}  // namespace genscope::ui
