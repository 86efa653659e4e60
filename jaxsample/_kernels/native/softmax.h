// A row's softmax in ordinary floats: for logprobs and statistics, and for estimates of the exact sums.
#pragma once

#include "row.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

constexpr float kDeepest = 100;  // A greater depth counts as this, which keeps every weight normal.

// `2**-depth`, with a relative error under 3e-7. It is exactly 1 at 0.
template <size_t kCount>
inline std::array<Floats, kCount> Weight(const std::array<Floats, kCount>& depths) {
  constexpr float kSeries[] = {
      1, -0.693147004F, 0.240222424F, -0.0555073358F, 0.00967151299F, -0.00132647273F};
  constexpr float kRounder = 0x1.8p23F;  // A sum with this has the nearest integer in its lowest bits.
  Floats rounded[kCount];
  Floats fraction[kCount];
  std::array<Floats, kCount> series;
  for (size_t i = 0; i < kCount; ++i) {
    const Floats depth = Min(depths[i], Broadcast(kDeepest));
    rounded[i] = depth + kRounder;
    fraction[i] = depth - (rounded[i] - kRounder);
    series[i] = Broadcast(kSeries[5]);
  }
  for (int power = 4; power >= 0; --power) {
    for (size_t i = 0; i < kCount; ++i) series[i] = series[i] * fraction[i] + kSeries[power];
  }
  for (size_t i = 0; i < kCount; ++i) {
    series[i] = BitCast<Floats>(BitCast<Words>(series[i]) - (BitCast<Words>(rounded[i]) << 23));
  }
  return series;
}

struct WeightSums {
  double total;
  double product;
};

// Over the blocks whose maximum passes `test`, the sums of the weights `2**-depth(logits)` and, if `factor`
// is given, of their products with `factor(logits, ids)`. Only a block's share of a lane is summed in
// float32, so the relative error is under 3e-6, and in practice a tenth of that.
template <typename Test, typename DepthOf, typename Factor = std::nullptr_t>
inline WeightSums SumWeights(Row& row, Test test, DepthOf depth, Factor factor = nullptr) {
  Doubles totals = {};
  Doubles products = {};
  row.ForEachBlock(test, [&](int32_t b) {
    const float* logits = row.Block(b);
    Ints ids = Iota(b * kBlock);
    Floats block_totals = {};
    Floats block_products = {};
    for (const float* end = logits + kBlock; logits != end;) {
      Group<Floats> depths;
      for (size_t i = 0; i < kGroup; ++i) depths[i] = depth(Load<Floats>(logits + i * kLanes));
      const Group<Floats> weights = Weight(depths);
      block_totals += (weights[0] + weights[1]) + (weights[2] + weights[3]);
      for (size_t i = 0; i < kGroup; ++i, logits += kLanes, ids += kLanes) {
        if constexpr (!std::is_null_pointer_v<Factor>) {
          block_products += weights[i] * factor(Load<Floats>(logits), ids);
        }
      }
    }
    totals += SumOfHalves(block_totals);
    products += SumOfHalves(block_products);
  });
  return {SumOfLanes(totals), SumOfLanes(products)};
}

struct Softmax {
  double log_total;  // `log(sum(exp((logits - top) / temperature)))`
  double entropy;    // In nats.
};

template <bool kWithEntropy>
inline Softmax SoftmaxOf(Row& row, float top, float temperature) {
  constexpr double kLn2 = 0.6931471805599453;
  const auto scale = static_cast<float>(1 / (kLn2 * temperature));
  const auto depth = [=](Floats logits) { return (top - logits) * scale; };
  // Even if every token were this deep, they would add only 6e-8 to a total of at least 1.
  const auto negligible = static_cast<float>(24 + std::log2(row.size()));
  const auto counts = [&](Floats maxima) { return depth(maxima) < negligible; };
  if constexpr (kWithEntropy) {
    const auto finite_depth = [&](Floats logits, Ints /*ids*/) {
      return Min(depth(logits), Broadcast(kDeepest));
    };
    const WeightSums sums = SumWeights(row, counts, depth, finite_depth);
    return {std::log(sums.total), std::log(sums.total) + kLn2 * sums.product / sums.total};
  }
  return {std::log(SumWeights(row, counts, depth).total), 0};
}

}  // namespace jaxsample::JAXSAMPLE_LEVEL
