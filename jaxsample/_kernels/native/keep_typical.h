// `KeepTypical`. It is `KeepMass` in another order: by rising distance from the mean depth, then rising id.
#pragma once

#include "distribution.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

// Sums the mass in bins of distance, and puts in order only the bin in which the sum reaches the goal.
class KeepTypical {
 public:
  void Apply(Row& row, Depth depth, uint32_t numerator) {
    const Distribution all = DistributionOf(row, depth);
    const auto distance = [&](Floats logits) {
      const Floats difference = depth(logits) - all.mean_depth;
      return Max(difference, -difference);
    };
    const auto bin_of = [&](Floats logits) {
      return Truncate(Min(distance(logits), Broadcast(kMasslessDepth)) * float{kBinsPerBit});
    };

    bins_.fill(0);
    ForEachVectorWithMass(row, depth, [&](Floats logits, Ints /*ids*/, uint32_t /*lanes*/) {
      const Masses masses = Mass(depth(logits));
      const Ints bins = bin_of(logits);
      for (int i = 0; i < kLanes; ++i) bins_[bins[i]] += masses[i];
    });
    uint64_t goal = std::max<uint64_t>(ShareRoundedUp(all.mass, numerator), 1);
    int32_t bin = 0;
    while (bins_[bin] < goal) goal -= bins_[bin++];

    weighed_.clear();
    ForEachVectorWithMass(row, depth, [&](Floats logits, Ints ids, uint32_t lanes) {
      lanes &= TrueLanes(bin_of(logits) == bin);
      if (lanes == 0) return;
      const Masses masses = Mass(depth(logits));
      const Floats distances = distance(logits);
      ForEachBit(lanes, [&](int i) { weighed_.push_back({TokenOf(-distances[i], ids[i]), masses[i]}); });
    });
    const Token last = Select(weighed_, goal, [](const Weighed& x) { return x.mass; }).token;

    const float radius = -LogitOf(last);
    const auto may_keep = [&](Floats maxima) { return depth(maxima) - all.mean_depth <= radius; };
    row.KeepIf(may_keep, [&](Floats logits, Ints ids) {
      const Floats distances = distance(logits);
      return (distances < radius) | ((distances == radius) & (ids <= IdOf(last)));
    });
  }

 private:
  static constexpr int kBinsPerBit = 16;

  // Calls `visit(logits, ids, lanes)` for each vector in which some lanes may have mass.
  template <typename Visit>
  static void ForEachVectorWithMass(Row& row, Depth depth, Visit visit) {
    ForEachBlockWithMass(row, depth, [&](int32_t b) {
      row.ForEachVector(b, [&](Floats logits, Ints ids) {
        if (const uint32_t lanes = TrueLanes(depth(logits) < kMasslessDepth)) visit(logits, ids, lanes);
      });
    });
  }

  std::array<uint64_t, static_cast<size_t>(kMasslessDepth) * kBinsPerBit + 1> bins_ = {};
  std::vector<Weighed> weighed_;
};

}  // namespace jaxsample::JAXSAMPLE_LEVEL
