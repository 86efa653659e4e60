// `KeepDepth`, which keeps the first token and those within a limit on the depth.
#pragma once

#include "distribution.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

// Whether a cut is a limit on the depth that needs no sum over the row.
inline bool IsFixedDepth(const Cut& cut) {
  return cut.form == Form::kKeepDepth && cut.depth != nullptr && cut.total_power == 0 &&
         cut.probability == nullptr && cut.past_mean == nullptr;
}

// The greatest of the limits that a cut has.
inline float DepthLimit(const Cut& cut, int64_t r, Row& row, Depth depth) {
  if (IsFixedDepth(cut)) return cut.depth[r];
  const Distribution all =
      cut.past_mean != nullptr ? DistributionOf(row, depth) : Distribution{TotalMass(row, depth), 0};
  float limit = -kInfinity;
  if (cut.depth != nullptr) {
    limit = cut.depth[r] + static_cast<float>(cut.total_power) * Log2(TotalOf(all.mass));
  }
  if (cut.probability != nullptr) limit = Max(limit, DepthOf(cut.probability[r], all.mass));
  if (cut.past_mean != nullptr) limit = Max(limit, cut.past_mean[r] + all.mean_depth);
  return limit;
}

inline void KeepDepth(const Cut& cut, int64_t r, Row& row, Depth depth) {
  if (const float limit = DepthLimit(cut, r, row, depth); limit >= 0) {
    const auto is_near = [&](Floats logits) { return depth(logits) <= limit; };
    row.KeepIf(is_near, [&](Floats logits, Ints /*ids*/) { return is_near(logits); });
  } else {
    KeepThrough(row, TokenOf(depth.top, FirstId(row, depth.top)));
  }
}

}  // namespace jaxsample::JAXSAMPLE_LEVEL
