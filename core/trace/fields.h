#pragma once

#include "core/trace/attachments.h"
#include "core/trace/request.h"
#include "core/trace/session_info.h"
#include "core/trace/step_record.h"

/// The JSON name of every field of every record, stated once for writing and reading.
/// These names are part of the file format: add to them, and rename none.
namespace genscope::fields {

template <typename Visit>
void of(TokenLimits& value, Visit&& field) {
    field("min_p", value.minP);
    field("no_repeat_ngram_size", value.noRepeatNgramSize);
    field("min_new_tokens", value.minNewTokens);
    field("min_length", value.minLength);
    field("bad_words_ids", value.badWords);
    field("suppress_tokens", value.suppressed);
    field("begin_suppress_tokens", value.suppressedAtBegin);
}

template <typename Visit>
void of(Sampling& value, Visit&& field) {
    field("temperature", value.temperature);
    field("top_k", value.topK);
    field("top_p", value.topP);
    field("seed", value.seed);
    field("repetition_penalty", value.repetitionPenalty);
    field("limits", value.limits);
}

template <typename Visit>
void of(LoadOptions& value, Visit&& field) {
    field("dtype", value.dtype);
    field("devices", value.devices);
    field("tp", value.tensorParallel);
    field("tp_plan", value.plan);
}

template <typename Visit>
void of(RunOptions& value, Visit&& field) {
    field("cache", value.cache);
    field("max_cache_len", value.maxCacheLength);
    field("prefill_chunk", value.prefillChunk);
    field("max_new_tokens", value.maxNewTokens);
    field("ignore_eos", value.ignoreEos);
    field("max_length", value.maxLength);
    field("sampling", value.sampling);
}

template <typename Visit>
void of(ReportFocus& value, Visit&& field) {
    field("branch", value.branch);
    field("step", value.step);
}

template <typename Visit>
void of(SessionInfo& value, Visit&& field) {
    field("writer", value.writer);
    field("versions", value.versions);
    field("load", value.load);
    field("run", value.run);
    field("holds_sequence", value.holdsSequence);
    field("redacted", value.redacted);
    field("command", value.command);
    field("rank", value.rank);
    field("group", value.group);
    field("script", value.script);
    field("keeps", value.keeps);
    field("run_id", value.runId);
    field("part", value.part);
    field("ranks", value.ranks);
    field("options", value.options);
    field("verifies", value.verifies);
    field("focus", value.focus);
}

template <typename Visit>
void of(Ending& value, Visit&& field) {
    field("remarks", value.remarks);
    field("lost", value.lost);
    field("traces", value.traces);
    field("idle", value.isIdle);
}

template <typename Visit>
void of(DeviceInfo& value, Visit&& field) {
    field("name", value.name);
    field("description", value.description);
    field("simulated", value.simulated);
}

template <typename Visit>
void of(Holding& value, Visit&& field) {
    field("device", value.device);
    field("bytes", value.bytes);
}

template <typename Visit>
void of(ModuleInfo& value, Visit&& field) {
    field("kind", value.kind);
    field("name", value.name);
    field("sizes", value.sizes);
}

template <typename Visit>
void of(LayerInfo& value, Visit&& field) {
    field("name", value.name);
    field("mask", value.mask);
    field("window", value.window);
    field("blocks", value.blocks);
    field("weights", value.weights);
    field("may_have_window", value.mayHaveWindow);
    field("chunk", value.chunk);
}

template <typename Visit>
void of(Placeholder& value, Visit&& field) {
    field("kind", value.kind);
    field("id", value.id);
    field("is_declared", value.isDeclared);
}

template <typename Visit>
void of(ChatForm& value, Visit&& field) {
    field("end_of_turn", value.endOfTurn);
    field("starts_with_bos", value.startsWithBos);
    field("after_user", value.afterUser);
    field("generation_prompt", value.generationPrompt);
    field("specials", value.specials);
}

template <typename Visit>
void of(SpecialTokens& value, Visit&& field) {
    field("bos", value.bos);
    field("pad", value.pad);
    field("eos", value.eos);
    field("placeholders", value.placeholders);
    field("chat", value.chat);
    field("adds_bos", value.addsBos);
}

template <typename Visit>
void of(HeadRecord& value, Visit&& field) {
    field("equals_embedding", value.equalsEmbedding);
    field("in_checkpoint", value.inCheckpoint);
    field("in_model", value.inModel);
}

template <typename Visit>
void of(ModelInfo& value, Visit&& field) {
    field("name", value.name);
    field("path", value.path);
    field("family", value.family);
    field("dtype", value.dtype);
    field("positions", value.positions);
    field("position_axes", value.positionAxes);
    field("width", value.width);
    field("vocabulary", value.vocabulary);
    field("context", value.context);
    field("parameters", value.parameters);
    field("embedding_norm", value.embeddingNorm);
    field("eos_ids", value.eosIds);
    field("devices", value.devices);
    field("embedding_weights", value.embeddingWeights);
    field("head_weights", value.headWeights);
    field("layers", value.layers);
    field("notes", value.notes);
    field("tokens", value.tokens);
    field("has_encoder", value.hasEncoder);
    field("image_marker", value.imageMarker);
    field("ranks", value.ranks);
    field("head", value.head);
    field("weights_digest", value.weightsDigest);
    field("weights_hash", value.weightsHash);
}

template <typename Visit>
void of(Segment& value, Visit&& field) {
    field("kind", value.kind);
    field("row", value.row);
    field("text", value.text);
    field("source", value.source);
    field("ids", value.ids);
    field("embeddings", value.embeddings);
    field("role", value.role);
}

template <typename Visit>
void of(Prompt& value, Visit&& field) {
    field("ids", value.ids);
    field("digests", value.digests);
    field("padding", value.padding);
    field("past", value.past);
}

template <typename Visit>
void of(RequestAttachment& value, Visit&& field) {
    field("name", value.name);
    field("shape", value.shape);
    field("digest", value.digest);
    field("kind", value.kind);
    field("places", value.places);
}

template <typename Visit>
void of(Request& value, Visit&& field) {
    field("inferred", value.inferred);
    field("source", value.source);
    field("prompts", value.prompts);
    field("attachments", value.attachments);
    field("given", value.given);
    field("settings", value.settings);
    field("eos_ids", value.eosIds);
    field("max_new_tokens", value.maxNewTokens);
    field("returned", value.returned);
    field("drafts_for", value.draftsFor);
    field("name", value.name);
}

template <typename Visit>
void of(TopK& value, Visit&& field) {
    field("ids", value.ids);
    field("logits", value.logits);
    field("probabilities", value.probabilities);
}

template <typename Visit>
void of(PaddingEffect& value, Visit&& field) {
    field("processor", value.processor);
    field("token", value.token);
    field("best", value.best);
    field("best_alone", value.bestAlone);
}

template <typename Visit>
void of(RowRecord& value, Visit&& field) {
    field("request", value.request);
    field("parent", value.parent);
    field("choice_index", value.choiceIndex);
    field("top", value.top);
    field("processed", value.processed);
    field("stop", value.stop);
    field("likeliest", value.likeliest);
    field("recent", value.recent);
    field("padding_effect", value.paddingEffect);
}

template <typename Visit>
void of(SequenceRecord& value, Visit&& field) {
    field("id", value.id);
    field("parent", value.parent);
    field("request", value.request);
    field("row", value.row);
    field("begin", value.begin);
    field("fed", value.fed);
    field("past", value.past);
    field("guessed", value.guessed);
    field("overwrites", value.overwrites);
    field("outcome", value.outcome);
    field("chosen", value.chosen);
}

template <typename Visit>
void of(TableChange& value, Visit&& field) {
    field("sequence", value.sequence);
    field("first", value.first);
    field("blocks", value.blocks);
}

template <typename Visit>
void of(BlockCopy& value, Visit&& field) {
    field("from", value.from);
    field("to", value.to);
}

template <typename Visit>
void of(PagedKeys& value, Visit&& field) {
    field("layers", value.layers);
    field("block_size", value.blockSize);
    field("slots", value.slots);
    field("changes", value.changes);
    field("copies", value.copies);
    field("loaded", value.loaded);
}

template <typename Visit>
void of(PagedStates& value, Visit&& field) {
    field("layers", value.layers);
    field("slots", value.slots);
    field("before", value.before);
    field("after", value.after);
}

template <typename Visit>
void of(PoolRecord& value, Visit&& field) {
    field("keys", value.keys);
    field("states", value.states);
    field("released", value.released);
    field("ended", value.ended);
}

template <typename Visit>
void of(KernelMask& value, Visit&& field) {
    field("kind", value.kind);
    field("lengths", value.lengths);
    field("window", value.window);
}

template <typename Visit>
void of(Tops& value, Visit&& field) {
    field("ids", value.ids);
    field("logits", value.logits);
    field("probabilities", value.probabilities);
}

template <typename Visit>
void of(BatchColumns& value, Visit&& field) {
    field("ids", value.ids);
    field("positions", value.positions);
    field("origins", value.origins);
    field("requests", value.requests);
    field("starts", value.starts);
    field("pasts", value.pasts);
    field("chosen", value.chosen);
    field("top", value.top);
    field("masks", value.masks);
    field("layer_masks", value.layerMasks);
    field("device", value.device);
}

template <typename Visit>
void of(FedEmbedding& value, Visit&& field) {
    field("row", value.row);
    field("index", value.index);
    field("segment", value.segment);
    field("segment_row", value.segmentRow);
    field("digest", value.digest);
    field("norm", value.norm);
    field("computed", value.computed);
    field("token", value.token);
}

template <typename Visit>
void of(StrayKeys& value, Visit&& field) {
    field("kind", value.kind);
    field("query", value.query);
    field("places", value.places);
    field("step", value.step);
}

template <typename Visit>
void of(KeyRead& value, Visit&& field) {
    field("sequence", value.sequence);
    field("written", value.written);
    field("lost", value.lost);
    field("rotated", value.rotated);
    field("altered", value.altered);
    field("drift", value.drift);
    field("strays", value.strays);
}

template <typename Visit>
void of(MaskRecord& value, Visit&& field) {
    field("kind", value.kind);
    field("rows", value.rows);
    field("queries", value.queries);
    field("keys", value.keys);
    field("first_key", value.firstKey);
    field("runs", value.runs);
    field("implied", value.implied);
    field("reads", value.reads);
}

template <typename Visit>
void of(SourceRecord& value, Visit&& field) {
    field("length", value.length);
    field("padding", value.padding);
    field("unmasked", value.unmasked);
}

template <typename Visit>
void of(StaleKeys& value, Visit&& field) {
    field("row", value.row);
    field("step", value.step);
}

template <typename Visit>
void of(CrossRead& value, Visit&& field) {
    field("layers", value.layers);
    field("mask", value.mask);
    field("stale", value.stale);
}

template <typename Visit>
void of(Scatter& value, Visit&& field) {
    field("places", value.places);
    field("rows", value.rows);
}

template <typename Visit>
void of(Dropout& value, Visit&& field) {
    field("rate", value.rate);
    field("layer", value.layer);
    field("in_kernel", value.inKernel);
    field("training", value.training);
}

template <typename Visit>
void of(InputRecord& value, Visit&& field) {
    field("path", value.path);
    field("shape", value.shape);
    field("dtype", value.dtype);
    field("device", value.device);
    field("bytes", value.bytes);
    field("before", value.before);
    field("after", value.after);
}

template <typename Visit>
void of(TransferRecord& value, Visit&& field) {
    field("what", value.what);
    field("from", value.from);
    field("to", value.to);
    field("bytes", value.bytes);
    field("layer", value.layer);
}

template <typename Visit>
void of(KvRecord& value, Visit&& field) {
    field("kind", value.kind);
    field("dtype", value.dtype);
    field("k_proj", value.keyProjection);
    field("v_proj", value.valueProjection);
    field("shape", value.shape);
    field("capacity", value.capacity);
    field("length_before", value.lengthBefore);
    field("length_after", value.lengthAfter);
    field("written", value.written);
    field("bytes", value.bytes);
}

template <typename Visit>
void of(StateRecord& value, Visit&& field) {
    field("dtype", value.dtype);
    field("shape", value.shape);
    field("conv_shape", value.convolutionShape);
    field("length", value.length);
    field("padding", value.padding);
    field("before", value.before);
    field("after", value.after);
    field("rebuilt", value.rebuilt);
    field("norm", value.norm);
    field("change", value.change);
    field("bytes", value.bytes);
    field("dropped", value.dropped);
}

template <typename Visit>
void of(ShardRecord& value, Visit&& field) {
    field("device", value.device);
    field("inputs", value.inputs);
    field("kv", value.kv);
    field("state", value.state);
}

template <typename Visit>
void of(LayerRecord& value, Visit&& field) {
    field("layer", value.layer);
    field("mask", value.mask);
    field("shards", value.shards);
    field("projection", value.projection);
    field("norm", value.norm);
    field("non_finite", value.nonFinite);
    field("output_shape", value.outputShape);
}

template <typename Visit>
void of(NamedTensor& value, Visit&& field) {
    field("name", value.name);
    field("shape", value.shape);
    field("dtype", value.dtype);
    field("device", value.device);
    field("in_statement", value.inStatement);
    field("extremes", value.extremes);
    field("flaw", value.flaw);
}

template <typename Visit>
void of(MissingName& value, Visit&& field) {
    field("owner", value.owner);
    field("name", value.name);
    field("library", value.library);
    field("version", value.version);
    field("nearest", value.nearest);
}

template <typename Visit>
void of(Frequencies& value, Visit&& field) {
    field("name", value.name);
    field("is_blank", value.isBlank);
    field("values", value.values);
    field("configured", value.configured);
}

template <typename Visit>
void of(StepError& value, Visit&& field) {
    field("message", value.message);
    field("layer", value.layer);
    field("function", value.function);
    field("statement", value.statement);
    field("tensors", value.tensors);
    field("missing", value.missing);
    field("owner", value.owner);
    field("is_stop", value.isStop);
}

/// The outline has columns of its own.
template <typename Visit>
void of(StepRecord& value, Visit&& field) {
    field("fault", value.fault);
    field("edits", value.edits);
    field("source", value.source);
    field("restarted", value.restarted);
    field("reach", value.reach);
    field("sees_ahead", value.seesAhead);
    field("needs_reference", value.needsReference);
    field("settings", value.settings);
    field("remarks", value.remarks);
    field("sampling", value.sampling);
    field("rows", value.rowRecords);
    field("sequences", value.sequences);
    field("applied_positions", value.appliedPositions);
    field("key_positions", value.keyPositions);
    field("embeddings", value.embeddings);
    field("masks", value.masks);
    field("inputs", value.inputs);
    field("transfers", value.transfers);
    field("layers", value.layers);
    field("pool", value.pool);
    field("batch", value.batch);
    field("error", value.error);
    field("attachments", value.attachments);
    field("side_inputs", value.sideInputs);
    field("sources", value.sources);
    field("cross", value.cross);
    field("dropout", value.dropout);
    field("scatter", value.scatter);
    field("frequencies", value.frequencies);
}

template <typename Visit>
void of(PoolPlace& value, Visit&& field) {
    field("is_state", value.isState);
    field("layer", value.layer);
    field("number", value.number);
    field("writer", value.writer);
    field("written_at", value.writtenAt);
}

template <typename Visit>
void of(Mark& value, Visit&& field) {
    field("step", value.step);
    field("row", value.row);
    field("slot", value.slot);
    field("mask", value.mask);
    field("slots", value.slots);
    field("expected", value.expected);
    field("seen", value.seen);
    field("place", value.place);
}

template <typename Visit>
void of(Finding& value, Visit&& field) {
    field("rule", value.rule);
    field("severity", value.severity);
    field("step", value.step);
    field("last_step", value.lastStep);
    field("layer", value.layer);
    field("row", value.row);
    field("message", value.message);
    field("follows", value.follows);
    field("source", value.source);
    field("request", value.request);
    field("rank", value.rank);
    field("proof", value.proof);
    field("marks", value.marks);
}

template <typename Visit>
void of(Coverage& value, Visit&& field) {
    field("steps", value.steps);
    field("judged", value.judged);
    field("tolerance", value.tolerance);
}

template <typename Visit>
void of(Verdict& value, Visit&& field) {
    field("findings", value.findings);
    field("unchecked", value.unchecked);
    field("remarks", value.remarks);
    field("complete", value.complete);
    field("lost", value.lost);
    field("reference", value.reference);
}

template <typename Visit>
void of(ReferenceGap& value, Visit&& field) {
    field("step", value.step);
    field("row", value.row);
    field("index", value.index);
    field("layers", value.layers);
    field("logits", value.logits);
    field("problem", value.problem);
    field("out_of_time", value.outOfTime);
}

template <typename Visit>
void of(ReferenceOutput& value, Visit&& field) {
    field("step", value.step);
    field("row", value.row);
    field("indices", value.indices);
    field("layers", value.layers);
    field("projection", value.projection);
    field("norm", value.norm);
    field("past", value.past);
    field("windows", value.windows);
    field("logits", value.logits);
    field("without_hooks", value.withoutHooks);
    field("made_mask", value.madeMask);
    field("unseen_past", value.unseenPast);
}

template <typename Visit>
void of(Rounding& value, Visit&& field) {
    field("step", value.step);
    field("layers", value.layers);
    field("logits", value.logits);
}

template <typename Visit>
void of(Trial& value, Visit&& field) {
    field("kind", value.kind);
    field("numbers", value.numbers);
    field("layers", value.layers);
    field("projection", value.projection);
    field("norm", value.norm);
    field("logits", value.logits);
}

template <typename Visit>
void of(Diagnosis& value, Visit&& field) {
    field("step", value.step);
    field("row", value.row);
    field("index", value.index);
    field("layer", value.layer);
    field("trials", value.trials);
    field("parts", value.parts);
    field("ours", value.ours);
    field("theirs", value.theirs);
    field("keys", value.keys);
    field("values", value.values);
}

template <typename Visit>
void of(PinnedTensor& value, Visit&& field) {
    field("name", value.name);
    field("row", value.row);
    field("layer", value.layer);
    field("head", value.head);
    field("origin", value.origin);
    field("values", value.values);
    field("tokens", value.tokens);
}

}  // namespace genscope::fields
