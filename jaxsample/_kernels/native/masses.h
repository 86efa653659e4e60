// Exact sums of the tokens' integer masses.
#pragma once

#include "order.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

struct Weighed {
  Token token;
  uint64_t mass;

  bool operator<(const Weighed& other) const { return token < other.token; }
};

// Calls `visit(b)` for each block that may have any mass.
template <typename Visit>
inline void ForEachBlockWithMass(Row& row, Depth depth, Visit visit) {
  row.ForEachBlock([&](Floats maxima) { return depth(maxima) < kMasslessDepth; }, visit);
}

// The mass of those tokens of a block that pass `test(logits, ids)`.
template <typename Test>
inline uint64_t BlockMass(Row& row, int32_t b, Depth depth, Test test) {
  const float* logits = row.Block(b);
  Ints ids = Iota(b * kBlock);
  Masses sum = {};
  for (const float* end = logits + kBlock; logits != end;) {
    Group<Floats> depths;
    for (size_t i = 0; i < kGroup; ++i) depths[i] = depth(Load<Floats>(logits + i * kLanes));
    for (const Masses& masses : Mass(depths)) {
      sum += masses.Where(test(Load<Floats>(logits), ids));
      logits += kLanes;
      ids += kLanes;
    }
  }
  return sum.Sum();
}

// Calls `visit(b, mass)` for each block that has any mass.
template <typename Visit>
inline void ForEachBlockMass(Row& row, Depth depth, Visit visit) {
  const auto all = [&](Floats /*logits*/, Ints /*ids*/) { return ~Ints{}; };
  ForEachBlockWithMass(row, depth, [&](int32_t b) { visit(b, BlockMass(row, b, depth, all)); });
}

inline uint64_t TotalMass(Row& row, Depth depth) {
  uint64_t total = 0;
  ForEachBlockMass(row, depth, [&](int32_t /*b*/, uint64_t mass) { total += mass; });
  return total;
}

inline uint64_t MassBefore(Row& row, Depth depth, Token token) {
  const IsBefore is_before(token);
  uint64_t total = 0;
  is_before.ForEachBlock(row, [&](int32_t b) { total += BlockMass(row, b, depth, is_before); });
  return total;
}

}  // namespace jaxsample::JAXSAMPLE_LEVEL
