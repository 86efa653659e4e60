// A row's softmax in ordinary floats, for logprobs and statistics. No token depends on it.
#pragma once

#include "row.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

// `2**x` for `x` in [-100, 0], with a relative error under 2e-7. It is exactly 1 at 0.
inline Floats Exp2(Floats x) {
  constexpr float kRounder = 0x1.8p23F;  // A sum with this has the nearest integer in its lowest bits.
  const Floats rounded = x + kRounder;
  const Floats f = x - (rounded - kRounder);
  const Floats power =
      1 + f * (0.693147004F +
               f * (0.240222424F + f * (0.0555073358F + f * (0.00967151299F + f * 0.00132647273F))));
  return BitCast<Floats>(BitCast<Words>(power) + (BitCast<Words>(rounded) << 23));
}

struct Softmax {
  double log_total;  // `log(sum(exp((logits - top) / temperature)))`
  double entropy;    // In nats.
};

template <bool kWithEntropy>
inline Softmax SoftmaxOf(Row& row, float top, float temperature) {
  constexpr double kLn2 = 0.6931471805599453;
  // A million tokens that are this many bits less likely than the first add under 2e-8 to the total.
  constexpr float kNegligible = -46;
  const auto scale = static_cast<float>(1 / (kLn2 * temperature));
  double total = 0;
  double moment = 0;
  row.ForEachBlock([&](Floats maxima) { return (maxima - top) * scale > kNegligible; },
                   [&](int32_t b) {
                     Floats totals = {};
                     Floats moments = {};
                     row.ForEachVector(b, [&](Floats logits, Ints /*ids*/) {
                       const Floats exponents = Max((logits - top) * scale, Broadcast(-100));
                       const Floats weights = Exp2(exponents);
                       totals += weights;
                       if (kWithEntropy) moments -= weights * exponents;
                     });
                     total += SumOfLanes<double>(totals);
                     if (kWithEntropy) moment += SumOfLanes<double>(moments);
                   });
  return {std::log(total), std::log(total) + kLn2 * moment / total};
}

}  // namespace jaxsample::JAXSAMPLE_LEVEL
