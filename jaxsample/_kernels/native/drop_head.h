// `DropHead`, which takes away the tokens that reach a probability, all but the last of them.
#pragma once

#include "distribution.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

// `head` is only room to work in.
inline void DropHead(const Cut& cut, int64_t r, Row& row, Depth depth, std::vector<Token>& head) {
  const float limit = cut.probability[r] > 0 ? DepthOf(cut.probability[r], TotalMass(row, depth)) : kInfinity;
  const auto is_in_head = [&](Floats logits) {
    return (depth(logits) <= limit) & IsUnmasked(logits, depth.top);
  };
  head.clear();
  row.ForEachBlock(is_in_head, [&](int32_t b) {
    Collect(row, b, [&](Floats logits, Ints /*ids*/) { return is_in_head(logits); }, head);
  });
  if (head.size() < 2) return;
  std::vector<Token> kept = {*std::max_element(head.begin(), head.end())};
  ForEachListed(cut.spared_ids, r, [&](int32_t id) {
    if (row.Has(id)) kept.push_back(TokenAt(row, id));
  });
  for (const Token token : head) row.Set(IdOf(token), -kInfinity);
  for (const Token token : kept) row.Set(IdOf(token), LogitOf(token));
  row.Refresh();
}

}  // namespace jaxsample::JAXSAMPLE_LEVEL
