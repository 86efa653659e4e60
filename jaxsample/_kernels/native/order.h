// The order of tokens: by falling logit, then rising id.
#pragma once

#include "row.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

// Maps the bits of flushed floats to integers that rise as the floats fall, and back.
template <typename T>
inline T Reversed(T bits) {
  return bits ^ ((bits >> 31) - 1) >> 1;
}

// A logit and its id, as one integer that sorts in the tokens' order.
enum class Token : uint64_t {};

inline Token TokenOf(float logit, int32_t id) {
  return Token{uint64_t{Reversed(BitCast<uint32_t>(Flush(logit)))} << 32 | static_cast<uint32_t>(id)};
}

inline Token TokenAt(Row& row, int32_t id) { return TokenOf(row.At(id), id); }
inline uint32_t KeyOf(Token token) { return static_cast<uint64_t>(token) >> 32; }
inline float LogitOf(Token token) { return BitCast<float>(Reversed(KeyOf(token))); }
inline int32_t IdOf(Token token) { return static_cast<int32_t>(static_cast<uint64_t>(token)); }

// The place directly after a token.
inline Token After(Token token) { return Token{static_cast<uint64_t>(token) + 1}; }

// A place after every token of a row, but before those at -inf.
inline Token End() { return TokenOf(-kInfinity, 0); }

// Tests which of some tokens come before a given one. Their logits need no flush: a subnormal falls on the
// same side of both limits as zero does, whether or not the processor takes subnormals for zero.
class IsBefore {
 public:
  explicit IsBefore(Token token) : id_(IdOf(token)), least_tied_(LogitOf(token)) {
    least_above_ = BitCast<float>(Reversed(Reversed(BitCast<uint32_t>(least_tied_)) - 1));
    if (least_tied_ == 0) {
      least_tied_ = BitCast<float>(BitCast<uint32_t>(-kSmallestNormal) - 1);
      least_above_ = kSmallestNormal;
    }
  }

  Ints operator()(Floats logits, Ints ids) const {
    return logits >= (ids < id_ ? Broadcast(least_tied_) : Broadcast(least_above_));
  }

  // Calls `visit(b)` for each block that may hold such a token.
  template <typename Visit>
  void ForEachBlock(Row& row, Visit visit) const {
    row.ForEachBlockFrom(id_ == 0 ? least_above_ : least_tied_, [&](int32_t b) {
      if (b * kBlock < id_ || row.maxima()[b] >= least_above_) visit(b);
    });
  }

 private:
  int32_t id_;
  float least_tied_;
  float least_above_;
};

// The first token of a row whose greatest logit is `top`.
inline int32_t FirstId(Row& row, float top) {
  const auto find = [&](const float* logits) {
    for (int32_t i = 0;; i += kLanes) {
      const uint32_t found = TrueLanes(Flush(Load<Floats>(logits + i)) == top);
      if (found != 0) return i + __builtin_ctz(found);
    }
  };
  const int32_t b = find(row.maxima().data());
  return b * kBlock + find(row.Block(b));
}

inline int32_t CountBefore(Row& row, Token token) {
  const IsBefore is_before(token);
  Ints count = {};
  is_before.ForEachBlock(row, [&](int32_t b) {
    row.ForEachVector(b, [&](Floats logits, Ints ids) { count -= is_before(logits, ids); });
  });
  return SumOfLanes(count);
}

// Puts every token after `last` at -inf.
inline void KeepThrough(Row& row, Token last) {
  row.KeepIf([&](Floats maxima) { return maxima >= LogitOf(last); }, IsBefore(After(last)));
}

// Appends the tokens of a block that pass `test(logits, ids)`.
template <typename Test>
inline void Collect(Row& row, int32_t b, Test test, std::vector<Token>& tokens) {
  const float* logits = row.Block(b);
  for (int first = 0; first < kBlock; first += 64) {
    uint64_t found = 0;
    Ints ids = Iota(b * kBlock + first);
    for (int i = 0; i < 64; i += kLanes, ids += kLanes) {
      found |= uint64_t{TrueLanes(test(Load<Floats>(logits + first + i), ids))} << i;
    }
    ForEachBit(found, [&](int i) { tokens.push_back(TokenOf(logits[first + i], b * kBlock + first + i)); });
  }
}

// Calls `visit(logit, id)` for about one token in `kSampleStride`, from the blocks that reach `least`.
constexpr int kSampleStride = 32;

template <typename Visit>
inline void ForEachSample(Row& row, float least, Visit visit) {
  row.ForEachBlockFrom(least, [&](int32_t b) {
    const float* logits = row.Block(b);
    for (int i = b % kSampleStride; i < kBlock; i += kSampleStride) visit(Flush(logits[i]), b * kBlock + i);
  });
}

// A finite logit that `count` of some flushed logits reach, and if possible not many more; or else `kLowest`.
inline float LogitReachedBy(const std::vector<float>& logits, int32_t count) {
  uint32_t too_high = Reversed(BitCast<uint32_t>(kInfinity));
  uint32_t reached = Reversed(BitCast<uint32_t>(kLowest));
  while (reached - too_high > 1) {
    const uint32_t middle = too_high + (reached - too_high) / 2;
    const float logit = Flush(BitCast<float>(Reversed(middle)));
    Ints counts = {};
    for (size_t i = 0; i < logits.size(); i += kLanes) counts -= Load<Floats>(&logits[i]) >= logit;
    const auto found = SumOfLanes(counts);
    (found >= count ? reached : too_high) = middle;
    if (found >= count && found <= count + count / 16) break;
  }
  return Flush(BitCast<float>(Reversed(reached)));
}

// The token at which the running total of `weight(token)`, in the tokens' order, reaches `goal`. The goal
// must be positive, and at most the whole total. This is quickselect, and it reorders the items.
template <typename Item, typename Weight>
inline Item Select(std::vector<Item>& items, uint64_t goal, Weight weight) {
  Item* begin = items.data();
  Item* end = begin + items.size();
  for (uint64_t random = 1;;) {
    random = random * 6364136223846793005U + 1442695040888963407U;
    std::swap(begin[((random >> 32) * (end - begin)) >> 32], end[-1]);
    const Item pivot = *--end;
    Item* middle = begin;
    uint64_t before = 0;
    for (Item* place = begin; place != end; ++place) {  // It has no branch to mispredict.
      const Item item = *place;
      const uint64_t is_before = item < pivot;
      *place = *middle;
      *middle = item;
      middle += is_before;
      before += weight(item) & -is_before;
    }
    *end = pivot;
    if (before >= goal) {
      end = middle;
    } else if (before + weight(pivot) >= goal) {
      return pivot;
    } else {
      goal -= before + weight(pivot);
      begin = middle;
    }
  }
}

// Finds a row's first tokens. Those at -inf do not count.
class FirstTokens {
 public:
  // The first `count` tokens in order, or all of them if there are fewer.
  const std::vector<Token>& Sorted(Row& row, int32_t count) {
    const Token last = Last(row, count);
    size_t size = 0;
    for (const Token token : tokens_) {
      if (token <= last) tokens_[size++] = token;
    }
    tokens_.resize(size);
    std::sort(tokens_.begin(), tokens_.end());
    return tokens_;
  }

  // The last of those, or a place after all tokens if there are fewer.
  Token Last(Row& row, int32_t count) {
    const float guess = Guess(row, count);
    if (!CollectFrom(row, guess, count) && (guess == kLowest || !CollectFrom(row, kLowest, count))) {
      return TokenOf(kLowest, row.size());
    }
    return Select(tokens_, count, [](Token /*token*/) { return uint64_t{1}; });
  }

 private:
  // A logit that a few more than `count` tokens reach. For a small count it is sure to have enough.
  float Guess(Row& row, int32_t count) {
    if (count <= row.num_blocks()) return LogitReachedBy(row.maxima(), count);
    sample_.clear();
    ForEachSample(row, kLowest, [&](float logit, int32_t /*id*/) { sample_.push_back(logit); });
    sample_.resize(sample_.size() + kLanes - sample_.size() % kLanes, -kInfinity);
    const int32_t expected = count / kSampleStride + 1;
    return LogitReachedBy(sample_, expected + 4 * static_cast<int32_t>(std::sqrt(expected)));
  }

  // Collects the tokens that reach `least`, and returns whether there are `count` of them.
  bool CollectFrom(Row& row, float least, size_t count) {
    tokens_.clear();
    const IsBefore reaches(TokenOf(least, row.size()));
    const IsBefore exceeds(TokenOf(least, 0));
    row.ForEachBlockFrom(least, [&](int32_t b) {
      if (tokens_.size() < count) {
        Collect(row, b, reaches, tokens_);
      } else if (row.maxima()[b] > least) {  // A later tie with `least` comes after all that were found.
        Collect(row, b, exceeds, tokens_);
      }
    });
    return tokens_.size() >= count;
  }

  std::vector<Token> tokens_;
  std::vector<float> sample_;
};

}  // namespace jaxsample::JAXSAMPLE_LEVEL
