// What a call may ask for besides tokens: `Ranking`, `Stats` and `kept`.
#pragma once

#include "order.h"
#include "softmax.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

// Writes what a failed row reports. The other functions here write over this.
inline void ClearReports(const Call& call, int64_t r) {
  if (const Ranking& ranking = call.ranking; ranking.count != nullptr) {
    std::fill_n(ranking.ids[r], ranking.ids.columns, -1);
    std::fill_n(ranking.logits[r], ranking.logits.columns, -kInfinity);
    std::fill_n(ranking.ranks[r], ranking.ranks.columns, 0);
    ranking.top[r] = ranking.log_total[r] = 0;
  }
  if (const Stats& stats = call.stats; stats.logprob != nullptr) {
    stats.logprob[r] = stats.entropy[r] = 0;
    stats.num_kept[r] = 0;
    if (stats.kept_ids) std::fill_n(stats.kept_ids[r], stats.kept_ids.columns, -1);
    if (stats.kept_logmass != nullptr) stats.kept_logmass[r] = 0;
  }
  if (call.kept) std::fill_n(call.kept[r], call.kept.columns, false);
  if (call.temperature != nullptr) call.temperature[r] = call.filters.temperature[r];
  if (call.surprise != nullptr) call.surprise[r] = 0;
}

inline void ReportRanking(const Ranking& ranking, int64_t r, Row& row, float temperature, int32_t chosen,
                          FirstTokens& first_tokens) {
  const auto write = [&](int64_t column, Token token, int32_t rank) {
    ranking.ids[r][column] = IdOf(token);
    ranking.logits[r][column] = LogitOf(token);
    ranking.ranks[r][column] = rank;
  };
  const auto write_id = [&](int64_t column, int32_t id) {
    if (!row.Has(id)) return;
    const Token token = TokenAt(row, id);
    write(column, token, 1 + CountBefore(row, token));
  };
  write_id(0, chosen);
  if (const auto count = std::min<int64_t>(ranking.count[r], ranking.ids.columns - 1); count > 0) {
    int32_t rank = 0;
    for (const Token token : first_tokens.Sorted(row, static_cast<int32_t>(count))) {
      ++rank;
      write(rank, token, rank);
    }
  }
  for (int64_t i = 0; i < ranking.listed.columns; ++i) write_id(1 + i, ranking.listed[r][i]);
  ranking.top[r] = row.Top();
  if (ranking.normalize) {
    ranking.log_total[r] = static_cast<float>(SoftmaxOf<false>(row, ranking.top[r], temperature).log_total);
  }
}

inline void ReportGreedyStats(const Stats& stats, int64_t r, int32_t first, int32_t chosen) {
  stats.logprob[r] = chosen == first ? 0 : -kInfinity;
  stats.num_kept[r] = 1;
  if (stats.kept_ids.columns > 0) stats.kept_ids[r][0] = first;
}

inline void ReportStats(const Stats& stats, int64_t r, Row& row, float temperature, int32_t chosen) {
  const float top = row.Top();
  const Softmax softmax = SoftmaxOf<true>(row, top, temperature);
  stats.logprob[r] = static_cast<float>((double{row.At(chosen)} - top) / temperature - softmax.log_total);
  stats.entropy[r] = static_cast<float>(softmax.entropy);
  stats.num_kept[r] = CountBefore(row, End());
}

// The log of the probability that the logits `given` put on the tokens of `kept`. It cuts `given` down to
// them.
inline float KeptLogmass(Row& given, Row& kept, float temperature) {
  const float top = given.Top();
  if (top == -kInfinity) return -kInfinity;
  const double log_total = SoftmaxOf<false>(given, top, temperature).log_total;
  given.KeepAsIn(kept);
  const float kept_top = given.Top();
  if (kept_top == -kInfinity) return -kInfinity;
  const double kept_log_total = SoftmaxOf<false>(given, kept_top, temperature).log_total;
  return static_cast<float>(
      std::min((double{kept_top} - top) / temperature + kept_log_total - log_total, 0.0));
}

// Follows `ReportStats`. It lists the kept ids or, if they do not fit, reads the logits again into `spare`.
inline void ReportKeptSet(const Call& call, int64_t r, Row& row, float temperature, FirstTokens& first_tokens,
                          Row& spare) {
  constexpr int32_t kDoesNotFit = -2;
  const Stats& stats = call.stats;
  int32_t* ids = stats.kept_ids[r];
  if (stats.num_kept[r] <= stats.kept_ids.columns) {
    for (const Token token : first_tokens.Sorted(row, stats.num_kept[r])) *ids++ = IdOf(token);
    return;
  }
  std::fill_n(ids, stats.kept_ids.columns, kDoesNotFit);
  spare.Read(Source(call.logits, r).Unmasked());
  stats.kept_logmass[r] = KeptLogmass(spare, row, temperature);
}

inline void ReportKept(bool* kept, Row& row) {
  row.ForEachBlockFrom(kLowest, [&](int32_t b) {
    const float* logits = row.Block(b);
    const int32_t first = b * kBlock;
    const int32_t count = std::min(kBlock, row.size() - first);
    for (int32_t i = 0; i < count; ++i) kept[first + i] = logits[i] > -kInfinity;
  });
}

}  // namespace jaxsample::JAXSAMPLE_LEVEL
