// Dynamic temperature, which rises with a row's entropy.
#pragma once

#include "distribution.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

// `base**exponent`, for a base in [0, 1].
inline float Power(float base, float exponent) {
  if (base <= 0) return exponent == 0 ? 1 : 0;
  const float depth = Flush(Guard(-Log2(base) * exponent));
  return depth < kMasslessDepth ? ShiftedWeights<1>({Broadcast(depth)})[0][0] * 0x1p-20F : 0;
}

inline float DynamicTemperature(Row& row, float top, float middle, float range, float exponent) {
  const auto is_counted = [&](Floats logits) { return IsUnmasked(logits, top); };
  Ints counts = {};
  row.ForEachBlock(is_counted, [&](int32_t b) {
    row.ForEachVector(b, [&](Floats logits, Ints /*ids*/) { counts -= is_counted(logits); });
  });
  const int32_t count = SumOfLanes(counts);
  if (count == 1) return middle;
  const Distribution plain = DistributionOf(row, {top, ScaleOf(1)});
  const float entropy = Guard(Log2(TotalOf(plain.mass)) + plain.mean_depth);
  const float ratio = Min(Guard(entropy * Reciprocal(Log2(static_cast<float>(count)))), 1.0F);
  const float low = Guard(Max(Flush(middle - range), 0.0F));
  const float high = Guard(middle + range);
  return Min(Max(low + Guard((high - low) * Power(ratio, exponent)), 0x1p-60F), 0x1p60F);
}

}  // namespace jaxsample::JAXSAMPLE_LEVEL
