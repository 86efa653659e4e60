// Finding the ids that would extend a repeat, as `Repeats` in edits.py defines them.
#pragma once

#include "arithmetic.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

// `multiplier * base**exponent`, by squaring. No product exceeds 2**100, so the result is finite.
inline float RepeatPenalty(float multiplier, float base, int32_t exponent) {
  const auto capped = [](float x) { return std::min(x, 0x1p100F); };
  float penalty = capped(multiplier);
  for (; exponent > 0; exponent >>= 1) {
    if (exponent % 2 == 1) penalty = capped(Guard(penalty * base));
    base = capped(Guard(base * base));
  }
  return penalty;
}

class RepeatFinder {
 public:
  // Calls `visit(id, length)` for each place of row `r` whose id extends a repeat. The time is linear in the
  // window's length. This is the Z algorithm (Gusfield, 1997), on the ids from the last to the first.
  template <typename Visit>
  void ForEach(const Edit& edit, int64_t r, Visit visit) {
    const Repeats& repeats = edit.repeats;
    ReadBackward(edit.segments, r, std::max(repeats.window[r], 0));
    const int32_t shortest = std::max(repeats.shortest[r], 0);
    const int32_t longest = SinceLastBreaker(repeats, r);
    if (longest < shortest) return;

    const int32_t* ids = backward_.data();
    const auto size = static_cast<int32_t>(backward_.size());
    lengths_.resize(size + 1);
    // Of the matches so far, the one that reaches furthest. The ids in it are a copy of the first ones.
    int32_t start = 0;
    int32_t end = 0;
    for (int32_t shift = 1; shift <= size; ++shift) {
      int32_t length = shift < end ? std::min(lengths_[shift - start], end - shift) : 0;
      while (shift + length < size && ids[length] == ids[shift + length]) ++length;
      if (length > 0 && shift + length > end) {
        start = shift;
        end = shift + length;
      }
      lengths_[shift] = length;
      if (length >= shortest && !IsBreaker(repeats, r, ids[shift - 1])) {
        visit(ids[shift - 1], std::min(length, longest));
      }
    }
  }

 private:
  void ReadBackward(const std::vector<Segment>& segments, int64_t r, int64_t window) {
    backward_.clear();
    for (auto segment = segments.rbegin(); segment != segments.rend(); ++segment) {
      const auto [start, end] = segment->Of(r);
      const auto have = static_cast<int64_t>(backward_.size());
      const int64_t count = std::min<int64_t>(end - start, window - have);
      backward_.resize(have + count);
      std::reverse_copy(end - count, end, backward_.begin() + have);
    }
  }

  static bool IsBreaker(const Repeats& repeats, int64_t r, int32_t id) {
    const Matrix<const uint32_t>& mask = repeats.breaker_mask;
    return id >= 0 && id / 32 < mask.columns && (mask[r][id / 32] >> id % 32 & 1) != 0;
  }

  // How many ids follow the last breaker, or all of them.
  int32_t SinceLastBreaker(const Repeats& repeats, int64_t r) const {
    const auto size = static_cast<int32_t>(backward_.size());
    int32_t since = repeats.breaker_mask ? 0 : size;
    while (since < size && !IsBreaker(repeats, r, backward_[since])) ++since;

    int32_t first = 0;
    for (int32_t last = 0; last < repeats.breaker_ids.columns; ++last) {
      const int32_t remaining = repeats.breaker_remaining[r][last];
      if (remaining < 0) break;
      if (remaining > 0) continue;
      const int32_t* sequence = repeats.breaker_ids[r];
      for (int32_t back = 0; back < since && back + last - first < size; ++back) {
        int32_t same = 0;
        while (same <= last - first && backward_[back + same] == sequence[last - same]) ++same;
        if (same > last - first) since = back;
      }
      first = last + 1;
    }
    return since;
  }

  std::vector<int32_t> backward_;
  std::vector<int32_t> lengths_;  // For each shift, how far the ids from there are a copy of the first ones.
};

}  // namespace jaxsample::JAXSAMPLE_LEVEL
