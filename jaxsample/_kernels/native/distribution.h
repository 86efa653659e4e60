// The softmax over the tokens that are left, in the exact arithmetic of docs/methods-spec.md.
#pragma once

#include "masses.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

// The sum of `2**-depth`, which is the reciprocal of the first token's probability.
inline float TotalOf(uint64_t mass) { return Guard(ToFloat(mass) * 0x1p-40F); }

// The depth of a token with some probability.
inline float DepthOf(float probability, uint64_t mass) { return -Log2(Guard(probability * TotalOf(mass))); }

struct Distribution {
  uint64_t mass;
  float mean_depth;  // The entropy in bits, less the first token's surprise.
};

inline Distribution DistributionOf(Row& row, Depth depth) {
  uint64_t mass = 0;
  uint64_t moment = 0;
  ForEachBlockWithMass(row, depth, [&](int32_t b) {
    const float* logits = row.Block(b);
    Masses masses = {};
    Masses moments = {};
    for (const float* end = logits + kBlock; logits != end;) {
      Group<Floats> depths;
      for (size_t i = 0; i < kGroup; ++i, logits += kLanes) depths[i] = depth(Load<Floats>(logits));
      const Group<Floats> weights = ShiftedWeights(depths);
      for (size_t i = 0; i < kGroup; ++i) {
        masses += RoundedDown(weights[i]);
        moments += RoundedDown(Guard(weights[i] * (depths[i] < kMasslessDepth ? depths[i] : Floats{})));
      }
    }
    mass += masses.Sum();
    moment += moments.Sum();
  });
  return {mass, Guard(ToFloat(moment) * Reciprocal(ToFloat(mass)))};
}

// `-log2` of a token's probability; inf if it has been cut.
inline float SurpriseOf(Row& row, Depth depth, int32_t id) {
  return Guard(depth(Broadcast(row.At(id)))[0] + Log2(TotalOf(TotalMass(row, depth))));
}

}  // namespace jaxsample::JAXSAMPLE_LEVEL
