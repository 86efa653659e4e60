// The filters that compare each token's probability with a cutoff: epsilon, eta, XTC and mirostat.
#pragma once

#include "distribution.h"
#include "filters.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

// Keeps the tokens within a depth, or else the first one.
inline void KeepNoDeeper(Row& row, Depth depth, float limit) {
  if (limit >= 0) return CutMinP(row, depth, limit);
  KeepThrough(row, TokenOf(depth.top, FirstId(row, depth.top)));
}

inline void CutEpsilon(Row& row, Depth depth, float cutoff) {
  KeepNoDeeper(row, depth, DepthOf(cutoff, TotalMass(row, depth)));
}

inline void CutEta(Row& row, Depth depth, float cutoff) {
  const Distribution all = DistributionOf(row, depth);
  KeepNoDeeper(row, depth, Max(DepthOf(cutoff, all.mass), Guard(-Log2(cutoff) * 0.5F) + all.mean_depth));
}

inline void CutMirostat(Row& row, Depth depth, float mu) {
  KeepNoDeeper(row, depth, mu - Log2(TotalOf(TotalMass(row, depth))));
}

// `choices` is only room to work in.
inline void CutTopChoices(Row& row, Depth depth, float threshold, std::vector<Token>& choices) {
  const float limit = threshold > 0 ? DepthOf(threshold, TotalMass(row, depth)) : kInfinity;
  const auto is_choice = [&](Floats logits) { return (depth(logits) <= limit) & (logits > -kInfinity); };
  choices.clear();
  row.ForEachBlock(is_choice, [&](int32_t b) {
    Collect(row, b, [&](Floats logits, Ints /*ids*/) { return is_choice(logits); }, choices);
  });
  if (choices.size() < 2) return;
  const Token last = *std::max_element(choices.begin(), choices.end());
  for (const Token choice : choices) {
    if (choice != last) row.Set(IdOf(choice), -kInfinity);
  }
  row.Refresh();
}

}  // namespace jaxsample::JAXSAMPLE_LEVEL
