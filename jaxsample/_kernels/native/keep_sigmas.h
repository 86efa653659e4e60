// `KeepSigmas`. The logits' deviation comes from integer sums of their gaps to the greatest.
#pragma once

#include "row.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

// A logit's gap to the `top` one in whole steps, of which the widest gap has between 2**19 and 2**20.
class Steps {
 public:
  Steps(float top, float lowest) : top_(top) {
    const int32_t exponent = (BitCast<int32_t>(Max(Gaps(Broadcast(lowest))[0], 0x1p-60F)) >> 23) - 127;
    scale_ = BitCast<float>((127 + 19 - exponent) << 23);
  }

  // A logit that counts as masked has 0.
  Ints operator()(Floats logits) const { return Truncate(Gaps(logits) * scale_); }

 private:
  Floats Gaps(Floats logits) const {
    const Floats gaps = top_ - logits;
    return (IsUnmasked(logits, top_) & (gaps >= 0x1p-60F)) ? gaps : Floats{};
  }

  float top_;
  float scale_ = 0;
};

inline void KeepSigmas(Row& row, float top, float n) {
  Floats lowest = Broadcast(top);
  Ints counts = {};
  row.ForEachBlockFrom(kLowest, [&](int32_t b) {
    Floats own = Broadcast(top);
    row.ForEachVector(b, [&](Floats logits, Ints /*ids*/) {
      const Ints is_counted = IsUnmasked(logits, top);
      own = Min(own, is_counted ? logits : Broadcast(top));
      counts -= is_counted;
    });
    lowest = Min(lowest, own);
  });

  const Steps steps(top, -MaxOfLanes(-lowest));
  uint64_t sum = 0;
  Longs squares = {};
  row.ForEachBlockFrom(kLowest, [&](int32_t b) {
    Ints sums = {};
    row.ForEachVector(b, [&](Floats logits, Ints /*ids*/) {
      const Ints own = steps(logits);
      const auto pairs = BitCast<Longs>(own);
      sums += own;
      squares += WideProduct(pairs, pairs) + WideProduct(pairs >> 32, pairs >> 32);
    });
    sum += SumOfLanes(sums);
  });

  const uint64_t count = SumOfLanes(counts);
  const auto size = static_cast<float>(count);
  const float halfway_past_mean = Guard(ToFloat(sum) * Reciprocal(size)) + 0.5F;
  const auto mean = static_cast<uint64_t>(halfway_past_mean);
  uint64_t deviations = count * mean * mean - 2 * mean * sum;  // It may wrap, but the whole sum does not.
  for (int i = 0; i < kLanes / 2; ++i) deviations += squares[i];
  const float limit = Guard(Guard(n * n) * ToFloat(deviations));
  const auto is_near = [&](Floats logits) {
    const Floats own = ToFloats(steps(logits));
    return (Guard(Guard(own * own) * size) <= limit) & IsUnmasked(logits, top);
  };
  row.KeepIf(is_near, [&](Floats logits, Ints /*ids*/) { return is_near(logits); });
}

}  // namespace jaxsample::JAXSAMPLE_LEVEL
