// The filters. Each puts the tokens that it cuts at -inf, so the row itself is the kept set.
#pragma once

#include "order.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

inline void CutMinP(Row& row, Depth depth, float max_depth) {
  const auto is_near = [&](Floats logits) { return depth(logits) <= Max(max_depth, 0.0F); };
  row.KeepIf(is_near, [&](Floats logits, Ints /*ids*/) { return is_near(logits); });
}

inline void CutTopK(Row& row, int32_t top_k, FirstTokens& first_tokens) {
  KeepThrough(row, first_tokens.Last(row, top_k));
}

// Calls `visit(b, mass)` for each block that has any mass.
template <typename Visit>
inline void ForEachBlockMass(Row& row, Depth depth, Visit visit) {
  row.ForEachBlock([&](Floats maxima) { return depth(maxima) < kMasslessDepth; },
                   [&](int32_t b) {
                     Masses sum = {};
                     row.ForEachVector(b, [&](Floats logits, Ints /*ids*/) { sum += Mass(depth(logits)); });
                     visit(b, sum.Sum());
                   });
}

// Top-p keeps a token if the mass before it is under `numerator / 2**24` of the total.
class TopP {
 public:
  void Cut(Row& row, Depth depth, uint32_t numerator) {
    uint64_t total = 0;
    ForEachBlockMass(row, depth, [&](int32_t /*b*/, uint64_t mass) { total += mass; });
    uint64_t goal = std::max<uint64_t>(ShareRoundedUp(total, numerator), 1);
    // Tokens are taken in bands of depth, and only the band in which the cut falls is put in any order.
    for (int band = 0; band * kBandDepth < kMasslessDepth; ++band) {
      const uint64_t mass = CollectBand(row, depth, band);
      if (mass >= goal) {
        return KeepThrough(row, Select(weighed_, goal, [](const Weighed& x) { return x.mass; }).token);
      }
      goal -= mass;
    }
  }

  // Whether `Cut` is sure to keep a token. This reads only the blocks that reach the token's logit, and
  // counts each other block as its greatest token alone, which can only make the total too small.
  static bool SurelyKeeps(Row& row, Depth depth, uint32_t numerator, Token token) {
    uint64_t before = 0;
    uint64_t total = 0;
    row.ForEachBlockFrom(LogitOf(token), [&](int32_t b) {
      Masses block_before = {};
      Masses block_total = {};
      row.ForEachVector(b, [&](Floats logits, Ints ids) {
        const Masses masses = Mass(depth(logits));
        block_before += masses.Where(IsBefore(logits, ids, token));
        block_total += masses;
      });
      before += block_before.Sum();
      total += block_total.Sum();
    });
    if (before == 0 || before < ShareRoundedUp(total, numerator)) return true;
    for (int32_t b = 0; b < row.num_blocks(); b += kLanes) {
      const auto maxima = Load<Floats>(&row.maxima()[b]);
      total += Mass(depth(maxima)).Where(maxima < LogitOf(token)).Sum();
    }
    return before < ShareRoundedUp(total, numerator);
  }

 private:
  static constexpr int kBandDepth = 3;

  struct Weighed {
    Token token;
    uint64_t mass;

    bool operator<(const Weighed& other) const { return token < other.token; }
  };

  // Fills `weighed_` with the tokens of one band, and returns their mass.
  uint64_t CollectBand(Row& row, Depth depth, int band) {
    const auto start = static_cast<float>(band * kBandDepth);
    const float end = start + kBandDepth;
    const auto is_in_band = [&](Floats logits) { return (depth(logits) >= start) & (depth(logits) < end); };
    tokens_.clear();
    row.ForEachBlock([&](Floats maxima) { return depth(maxima) < end; },
                     [&](int32_t b) { Collect(row, b, is_in_band, tokens_); });
    const size_t count = tokens_.size();
    tokens_.resize(count + kLanes, TokenOf(-kInfinity, 0));
    weighed_.resize(count + kLanes);
    uint64_t total = 0;
    for (size_t first = 0; first < count; first += kLanes) {
      Floats logits = {};
      for (int i = 0; i < kLanes; ++i) logits[i] = LogitOf(tokens_[first + i]);
      const Masses masses = Mass(depth(logits));
      for (int i = 0; i < kLanes; ++i) weighed_[first + i] = {tokens_[first + i], masses[i]};
      total += masses.Sum();
    }
    weighed_.resize(count);
    return total;
  }

  std::vector<Token> tokens_;
  std::vector<Weighed> weighed_;
};

}  // namespace jaxsample::JAXSAMPLE_LEVEL
