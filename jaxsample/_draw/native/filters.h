// Min-p and top-k. A filter puts the tokens that it cuts at -inf, so the row itself is the kept set.
#pragma once

#include "order.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

inline void CutMinP(Row& row, Depth depth, float max_depth) {
  const auto is_near = [&](Floats logits) { return depth(logits) <= Max(max_depth, 0.0F); };
  row.KeepIf(is_near, [&](Floats logits, Ints /*ids*/) { return is_near(logits); });
}

inline void CutTopK(Row& row, int32_t top_k, FirstTokens& first_tokens) {
  KeepThrough(row, first_tokens.Last(row, top_k));
}

}  // namespace jaxsample::JAXSAMPLE_LEVEL
