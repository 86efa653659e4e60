// The two ways to choose among a row's kept tokens: the race, and the inverse CDF.
#pragma once

#include "masses.h"
#include "noise.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

// The id with the least `depth + log2(E)`, and the lowest such id on a tie. `first` is a kept id, at best the
// likeliest. Rounded sums are monotonic, so a score with a floor in place of log2(E) is never too high.
template <typename Noise>
inline int32_t Race(Row& row, Depth depth, int32_t first, Noise noise) {
  float best = std::numeric_limits<float>::max();
  int32_t winner = first;
  const auto race_vector = [&](Floats depths, Ints ids) {
    const Words bits = noise.Bits(ids);
    if (TrueLanes(depths + noise.Floor(bits, ids) <= best) == 0) return;
    const Floats scores = depths + noise.Log2Noise(bits, ids);
    ForEachBit(TrueLanes(scores <= best), [&](int lane) {
      if (scores[lane] < best || (scores[lane] == best && ids[lane] < winner)) {
        best = scores[lane];
        winner = ids[lane];
      }
    });
  };

  // The likeliest token sets a score that rules out most blocks.
  const int32_t start = first / kLanes * kLanes;
  noise.Enter(first / kBlock);
  race_vector(depth(Load<Floats>(row.Block(first / kBlock) + start % kBlock)), Iota(start));

  for (int32_t base = 0; base < row.num_blocks(); base += kLanes) {
    const auto maxima = Load<Floats>(&row.maxima()[base]);
    if (TrueLanes(maxima > -kInfinity) == 0) continue;
    const Floats floors = noise.BlockFloor(Iota(base));
    const Floats bounds = depth(maxima) + floors;
    ForEachBit(TrueLanes(bounds <= best), [&](int lane) {
      if (bounds[lane] > best) return;
      const float floor = floors[lane];
      noise.Enter(base + lane);
      row.ForEachVector(base + lane, [&](Floats logits, Ints ids) {
        const Floats depths = depth(logits);
        if (TrueLanes(depths + floor <= best) != 0) race_vector(depths, ids);
      });
    });
  }
  return winner;
}

class InverseCdf {
 public:
  // The id at which the mass, summed in the order of ids, first exceeds `uniform` of its total.
  int32_t Choose(Row& row, Depth depth, float uniform) {
    uint64_t total = 0;
    masses_.assign(row.num_blocks(), 0);
    ForEachBlockMass(row, depth, [&](int32_t b, uint64_t mass) { total += masses_[b] = mass; });
    const float numerator = Min(Max(uniform * kAllMass, 0.0F), kAllMass - 1.0F);
    uint64_t left = ShareRoundedDown(total, static_cast<uint32_t>(numerator));
    int32_t b = 0;
    while (b + 1 < row.num_blocks() && masses_[b] <= left) left -= masses_[b++];
    const float* logits = row.Block(b);
    for (int first = 0; first < kBlock; first += kLanes) {
      const Masses masses = Mass(depth(Load<Floats>(logits + first)));
      for (int i = 0; i < kLanes; left -= masses[i++]) {
        if (masses[i] > left) return b * kBlock + first + i;
      }
    }
    return 0;  // Not reached: the first token alone has a mass of 2**40.
  }

 private:
  std::vector<uint64_t> masses_;
};

}  // namespace jaxsample::JAXSAMPLE_LEVEL
