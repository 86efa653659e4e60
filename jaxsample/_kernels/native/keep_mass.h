// `KeepMass`, which keeps a token if the mass before it is under `numerator / 2**24` of the total.
#pragma once

#include "masses.h"
#include "softmax.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

struct MassBounds {
  uint64_t low;
  uint64_t high;
};

// Bounds on the exact mass of some tokens, from the float sum of their weights, which takes half the time.
// That sum is within 3e-6 of the sum of `2**-depth`, and a mass before its floor is within 1e-6 of 2**40
// times that power. The floor takes less than 1 from each token, as does leaving out one that has no mass.
inline MassBounds BoundsOf(double weight, const Row& row) {
  constexpr double kError = 5e-6;
  return {static_cast<uint64_t>(std::max(weight * (0x1p40 * (1 - kError)) - row.size(), 0.0)),
          static_cast<uint64_t>(weight * (0x1p40 * (1 + kError)) + 1)};
}

// Whether the cut is sure to keep a token. Only the blocks that reach its logit are read. Each other block
// counts as its maximum alone, which can only make the total too small.
inline bool MassSurelyKeeps(Row& row, Depth depth, uint32_t numerator, Token token) {
  const IsBefore is_before(token);
  const auto one_if_before = [&](Floats logits, Ints ids) {
    return is_before(logits, ids) ? Broadcast(1) : Floats{};
  };
  const WeightSums near =
      SumWeights(row, [&](Floats maxima) { return maxima >= LogitOf(token); }, depth, one_if_before);
  const auto is_kept = [&](double total) {
    return BoundsOf(near.product, row).high < ShareRoundedUp(BoundsOf(total, row).low, numerator);
  };
  if (is_kept(near.total)) return true;
  Doubles far = {};
  for (int32_t b = 0; b < row.num_blocks(); b += kLanes) {
    const auto maxima = Load<Floats>(&row.maxima()[b]);
    far += SumOfHalves(maxima < LogitOf(token) ? Weight<1>({depth(maxima)})[0] : Floats{});
  }
  return is_kept(near.total + SumOfLanes(far));
}

// Finds the cut's last token without a sort. It goes down the row in bands of logits, and only the band in
// which the running mass reaches the goal is put in any order.
class KeepMass {
 public:
  void Apply(Row& row, Depth depth, uint32_t numerator) {
    const auto goal_of = [&](uint64_t total) {
      return std::max<uint64_t>(ShareRoundedUp(total, numerator), 1);
    };
    const auto has_mass = [&](Floats maxima) { return depth(maxima) < kMasslessDepth; };
    const MassBounds total = BoundsOf(SumWeights(row, has_mass, depth).total, row);
    begin_ = end_ = TokenOf(depth.top, 0);
    before_ = band_mass_ = 0;
    num_bands_ = 0;
    Weighed last = Find(row, depth, goal_of(total.low));
    const bool is_close_call = last.mass < goal_of(total.high);
    if (is_close_call) last = Find(row, depth, goal_of(TotalMass(row, depth)));
    KeepThrough(row, last.token);
  }

 private:
  static constexpr int kBandDepth = 3;
  static constexpr int kCrowd = 8192;  // To put more tokens in order costs more than a pass over a long row.
  static constexpr int kNarrowings = 6;

  // The first token that brings the running mass up to `goal`, with that running mass. A second search goes
  // on from the band of the first, so its goal must be no less.
  Weighed Find(Row& row, Depth depth, uint64_t goal) {
    while (before_ + band_mass_ < goal) {
      before_ += band_mass_;
      begin_ = end_;
      const auto band_depth = static_cast<float>(++num_bands_ * kBandDepth);
      const float least = Max(depth.top - band_depth / depth.scale, kLowest);
      end_ = std::max(begin_, band_depth < kMasslessDepth ? TokenOf(least, row.size()) : End());
      for (int tries = 0; !CollectBand(row, tries < kNarrowings ? kCrowd : row.size()); ++tries) {
        Narrow(row, depth, goal);
      }
      band_mass_ = Weigh(depth);
    }
    Weighed last = {Reaching(goal - before_), before_};
    for (const Weighed& x : weighed_) last.mass += x.token <= last.token ? x.mass : 0;
    return last;
  }

  // Fills `tokens_` with the band, unless it has more than `limit`.
  bool CollectBand(Row& row, size_t limit) {
    const IsBefore is_above(begin_);
    const IsBefore is_before_end(end_);
    const auto is_in_band = [&](Floats x, Ints ids) { return is_before_end(x, ids) & ~is_above(x, ids); };
    tokens_.clear();
    is_before_end.ForEachBlock(row, [&](int32_t b) {
      if (tokens_.size() <= limit) Collect(row, b, is_in_band, tokens_);
    });
    return tokens_.size() <= limit;
  }

  // Splits a crowded band where a sample of it suggests, and keeps the part that exact sums point to. The
  // split is aimed a little to the cut's wider side, so that two of them usually close in on it.
  void Narrow(Row& row, Depth depth, uint64_t goal) {
    tokens_.clear();
    ForEachSample(row, Max(LogitOf(end_), kLowest), [&](float logit, int32_t id) {
      if (const Token token = TokenOf(logit, id); token >= begin_ && token < end_) tokens_.push_back(token);
    });
    const uint64_t mass = Weigh(depth);
    if (mass == 0) return;
    const uint64_t aim = std::min((goal - before_) / kSampleStride, mass);
    const uint64_t margin = mass / tokens_.size() * (kCrowd / kSampleStride / 4);
    const uint64_t shifted = aim > mass / 2 ? aim - std::min(aim, margin) : aim + margin;
    const Token split = Reaching(std::clamp<uint64_t>(shifted, 1, mass));
    if (const uint64_t before = MassBefore(row, depth, split); before < goal) {
      begin_ = split;
      before_ = before;
    } else {
      end_ = split;
    }
  }

  // Fills `weighed_` from `tokens_`, and returns their mass.
  uint64_t Weigh(Depth depth) {
    const size_t count = tokens_.size();
    weighed_.resize(count);
    uint64_t total = 0;
    for (size_t first = 0; first < count; first += kLanes) {
      const int lanes = static_cast<int>(std::min<size_t>(kLanes, count - first));
      Words keys = {};
      for (int i = 0; i < kLanes; ++i) keys[i] = KeyOf(tokens_[std::min(first + i, count - 1)]);
      const Masses masses = Mass(depth(BitCast<Floats>(Reversed(keys))));
      for (int i = 0; i < lanes; ++i) {
        weighed_[first + i] = {tokens_[first + i], masses[i]};
        total += masses[i];
      }
    }
    return total;
  }

  Token Reaching(uint64_t mass) {
    return Select(weighed_, mass, [](const Weighed& x) { return x.mass; }).token;
  }

  Token begin_ = {};  // The band is from here to just before `end_`.
  Token end_ = {};
  uint64_t before_ = 0;  // The mass before the band, which is under the goal.
  uint64_t band_mass_ = 0;
  int num_bands_ = 0;
  std::vector<Token> tokens_;
  std::vector<Weighed> weighed_;
};

}  // namespace jaxsample::JAXSAMPLE_LEVEL
