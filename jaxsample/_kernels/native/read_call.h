// Fills a `Call` from the `DrawInputs` and `DrawOutputs` of interface.py.
#pragma once

#include "outline.h"

namespace jaxsample {

inline Edit ReadEdit(Node node, const Arrays& arrays) {
  Edit edit;
  edit.operation = static_cast<Operation>(node["operation"].value());
  arrays.Read(node["used"], edit.used);
  arrays.Read(node.Maybe("amounts"), edit.amounts);
  arrays.Read(node.Maybe("window"), edit.window);
  node["ids"]["segments"].ForEachPart([&](Node part) {
    Segment& segment = edit.segments.emplace_back();
    arrays.ReadTable(part["table"], segment.table);
    arrays.Read(part["index"], segment.index);
    arrays.Read(part["length"], segment.length);
  });
  if (edit.HasRepeats()) {
    const Node repeats = node["repeats"];
    arrays.Read(repeats["window"], edit.repeats.window);
    arrays.Read(repeats["shortest"], edit.repeats.shortest);
    arrays.Read(repeats.Maybe("breaker_mask"), edit.repeats.breaker_mask);
    arrays.Read(repeats.Maybe("breaker_ids"), edit.repeats.breaker_ids);
    arrays.Read(repeats.Maybe("breaker_remaining"), edit.repeats.breaker_remaining);
    arrays.Read(repeats.Maybe("spared_ids"), edit.repeats.spared_ids);
    repeats.Require(edit.repeats.breaker_ids.columns == edit.repeats.breaker_remaining.columns);
  }
  return edit;
}

inline Cut ReadCut(Node node, const Arrays& arrays) {
  Cut cut;
  cut.form = static_cast<Form>(node.value());
  if (cut.form == Form::kRescale && !node.Maybe("used")) return cut;
  arrays.Read(node["used"], cut.used);
  switch (cut.form) {
    case Form::kRescale:
      arrays.Read(node["spread"], cut.spread);
      arrays.Read(node["exponent"], cut.exponent);
      return cut;
    case Form::kKeepDepth:
      arrays.Read(node.Maybe("depth"), cut.depth);
      arrays.Read(node.Maybe("probability"), cut.probability);
      arrays.Read(node.Maybe("past_mean"), cut.past_mean);
      cut.total_power = node["total_power"].value();
      return cut;
    case Form::kKeepCount:
      arrays.Read(node["count"], cut.count);
      return cut;
    case Form::kKeepMass:
    case Form::kKeepTypical:
      arrays.Read(node["numerator"], cut.numerator);
      return cut;
    case Form::kKeepSigmas:
      arrays.Read(node["sigmas"], cut.sigmas);
      return cut;
    case Form::kDropHead:
      arrays.Read(node["probability"], cut.probability);
      arrays.Read(node.Maybe("spared_ids"), cut.spared_ids);
      return cut;
  }
  throw std::invalid_argument("a cut has an unknown form");
}

inline void ReadLogits(Node inputs, Arrays& arrays, Call& call) {
  const Node node = inputs["logits"];
  Logits& logits = call.logits;
  arrays.ReadValues(node["values"], call);
  logits.vocab_size = inputs["vocab_size"].value();
  node.Require(logits.vocab_size > 0 && logits.vocab_size <= std::min<int64_t>(logits.width, 1 << 23));
  arrays.Read(node.Maybe("mask"), logits.mask, (logits.vocab_size + 31) / 32);
  node["edits"].ForEachPart([&](Node edit) { logits.edits.push_back(ReadEdit(edit, arrays)); });
}

inline void ReadFilters(Node node, const Arrays& arrays, Filters& filters) {
  arrays.Read(node["is_random"], filters.is_random);
  arrays.Read(node["temperature"], filters.temperature);
  arrays.Read(node["scale"], filters.scale);
  node["cuts"].ForEachPart([&](Node cut) { filters.cuts.push_back(ReadCut(cut, arrays)); });
  arrays.Read(node.Maybe("order"), filters.order, static_cast<int64_t>(filters.cuts.size()));
}

inline void ReadRandomness(Node node, const Arrays& arrays, Randomness& randomness) {
  arrays.Read(node.Maybe("key"), randomness.key, 2);
  arrays.Read(node.Maybe("vllm_words"), randomness.vllm_words, 3);
  arrays.Read(node.Maybe("uniform"), randomness.uniform);
  arrays.Read(node.Maybe("watermark_words"), randomness.watermark_words, 6);
  arrays.Read(node.Maybe("is_marked"), randomness.is_marked);
}

inline void ReadRanking(Node query, Node answer, const Arrays& arrays, Ranking& ranking) {
  ranking.processed = query["processed"].value() != 0;
  ranking.normalize = query["normalize"].value() != 0;
  arrays.Read(query["count"], ranking.count);
  arrays.Read(query.Maybe("listed"), ranking.listed);
  arrays.Read(answer["ids"], ranking.ids, 1 + ranking.listed.columns);
  arrays.Read(answer["logits"], ranking.logits, ranking.ids.columns);
  arrays.Read(answer["ranks"], ranking.ranks, ranking.ids.columns);
  arrays.Read(answer["top"], ranking.top);
  arrays.Read(answer["log_total"], ranking.log_total);
}

inline void ReadStats(Node node, const Arrays& arrays, Stats& stats) {
  arrays.Read(node["logprob"], stats.logprob);
  arrays.Read(node["entropy"], stats.entropy);
  arrays.Read(node["num_kept"], stats.num_kept);
  arrays.Read(node.Maybe("kept_ids"), stats.kept_ids);
  arrays.Read(node.Maybe("kept_logmass"), stats.kept_logmass);
}

inline Call ReadCall(Node inputs, Node outputs, Arrays arrays) {
  Call call;
  ReadLogits(inputs, arrays, call);
  ReadFilters(inputs["filters"], arrays, call.filters);
  ReadRandomness(inputs["randomness"], arrays, call.randomness);
  arrays.Read(inputs["status"], call.status_before);
  arrays.Read(inputs.Maybe("forced"), call.forced);
  arrays.Read(inputs.Maybe("wants_surprise"), call.wants_surprise);

  arrays.Read(outputs["tokens"], call.tokens);
  arrays.Read(outputs["status"], call.status);
  if (const Node query = inputs.Maybe("ranking"))
    ReadRanking(query, outputs["ranking"], arrays, call.ranking);
  if (const Node stats = outputs.Maybe("stats")) ReadStats(stats, arrays, call.stats);
  arrays.Read(outputs.Maybe("kept"), call.kept, call.logits.vocab_size);
  arrays.Read(outputs.Maybe("temperature"), call.temperature);
  arrays.Read(outputs.Maybe("surprise"), call.surprise);
  return call;
}

}  // namespace jaxsample
