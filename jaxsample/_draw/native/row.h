// One row of logits, as blocks of 128 ids with the greatest logit of each.
#pragma once

#include "arithmetic.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

constexpr int kBlock = 128;

// The caller's logits are read once, for the blocks' maxima, and later steps use those to skip most blocks. A
// block is copied only when it has to be widened, masked or changed. Ids past the vocabulary are at -inf.
class Row {
 public:
  Row() { Fill(empty_.logits); }

  // Starts on row `r`, after its mask. Returns whether it was free of NaN and +inf before the mask.
  bool Read(const Logits& logits, int64_t r) {
    source_ = {logits.values, r * logits.width, logits.dtype, logits.mask ? logits.mask[r] : nullptr,
               logits.vocab_size};
    ForgetCopies();
    maxima_.assign(static_cast<size_t>(num_blocks() + kLanes - 1) / kLanes * kLanes, -kInfinity);
    return WithValues([&](const auto* values) { return Scan(values); });
  }

  // Starts on the same logits as a row that has not been changed yet.
  void ReadLike(const Row& other) {
    source_ = other.source_;
    ForgetCopies();
    maxima_ = other.maxima_;
  }

  int32_t size() const { return source_.size; }
  int32_t num_blocks() const { return (size() + kBlock - 1) / kBlock; }
  bool Has(int32_t id) const { return id >= 0 && id < size(); }

  // Flushed, and padded with -inf to whole vectors. A block that holds NaN has +inf.
  const std::vector<float>& maxima() const { return maxima_; }

  float Top() const {
    Floats top = Broadcast(-kInfinity);
    for (size_t b = 0; b < maxima_.size(); b += kLanes) top = Max(top, Load<Floats>(&maxima_[b]));
    return MaxOfLanes(top);
  }

  // The logits of a block. They are not flushed.
  const float* Block(int32_t b) {
    if (maxima_[b] == -kInfinity) return empty_.logits;
    if (places_[b] != kNoCopy) return copies_[places_[b]].logits;
    if (source_.dtype != Dtype::kFloat32 || !IsWhole(b) || IsMasked(b)) return Unpacked(b);
    return static_cast<const float*>(source_.values) + source_.offset + FirstId(b);
  }

  float At(int32_t id) { return Has(id) ? Flush(Block(id / kBlock)[id % kBlock]) : -kInfinity; }

  // Calls `visit(b)`, in rising order, for each block whose maximum passes a test of vectors.
  template <typename Test, typename Visit>
  void ForEachBlock(Test test, Visit visit) {
    const int32_t count = num_blocks();
    for (int32_t first = 0; first < count; first += kLanes) {
      ForEachBit(TrueLanes(test(Load<Floats>(&maxima_[first]))), [&](int lane) {
        if (first + lane < count) visit(first + lane);
      });
    }
  }

  // The same, for the blocks with a logit of at least `least`.
  template <typename Visit>
  void ForEachBlockFrom(float least, Visit visit) {
    ForEachBlock([&](Floats maxima) { return maxima >= least; }, visit);
  }

  // Calls `visit(logits, ids)` for each vector of a block.
  template <typename Visit>
  void ForEachVector(int32_t b, Visit visit) {
    const float* logits = Block(b);
    Ints ids = Iota(b * kBlock);
    for (int i = 0; i < kBlock; i += kLanes, ids += kLanes) visit(Load<Floats>(logits + i), ids);
  }

  // Changes one logit. Its block's maximum is +inf until `Refresh`.
  void Set(int32_t id, float logit) {
    const int32_t b = id / kBlock;
    if (maxima_[b] != kInfinity) {
      const float* old = Block(b);
      if (float* copy = Copy(b); copy != old) std::memcpy(copy, old, sizeof(Storage));
      maxima_[b] = kInfinity;
    }
    Copy(b)[id % kBlock] = logit;
  }

  void Refresh() {
    ForEachBlockFrom(kInfinity, [&](int32_t b) { maxima_[b] = MaxOrInfinity(Block(b)); });
  }

  // Puts every token at -inf.
  void Clear() { std::fill(maxima_.begin(), maxima_.end(), -kInfinity); }

  // Puts a token at -inf unless `keeps(logits, ids)` holds for it. It may hold only in blocks whose maximum
  // passes `may_keep(maxima)`, and the others are not read.
  template <typename MayKeep, typename Keeps>
  void KeepIf(MayKeep may_keep, Keeps keeps) {
    const Floats nothing = Broadcast(-kInfinity);
    for (size_t b = 0; b < maxima_.size(); b += kLanes) {
      const auto maxima = Load<Floats>(&maxima_[b]);
      Store(&maxima_[b], may_keep(maxima) ? maxima : nothing);
    }
    ForEachBlockFrom(kLowest, [&](int32_t b) {
      const float* old = Block(b);
      float* copy = Copy(b);
      Floats most = nothing;
      for (int i = 0; i < kBlock; i += kLanes) {
        auto logits = Load<Floats>(old + i);
        logits = keeps(logits, Iota(b * kBlock + i)) ? logits : nothing;
        Store(copy + i, logits);
        most = Max(most, logits);
      }
      maxima_[b] = Flush(MaxOfLanes(most));
    });
  }

 private:
  struct Source {
    const void* values;
    int64_t offset;
    Dtype dtype;
    const int32_t* mask;
    int32_t size;
  };
  struct alignas(64) Storage {
    float logits[kBlock];
  };
  static constexpr int32_t kNoCopy = -1;

  static int64_t FirstId(int32_t b) { return int64_t{b} * kBlock; }
  bool IsWhole(int32_t b) const { return b < size() / kBlock; }

  bool IsMasked(int32_t b) const {
    if (source_.mask == nullptr) return false;
    const int32_t* words = source_.mask + FirstId(b) / 32;
    return (words[0] & words[1] & words[2] & words[3]) != -1;
  }

  // The vector of logits from `id` on, after the mask.
  Floats Masked(Floats logits, int64_t id) const {
    const Ints bits = (Ints{} + 1) << Iota(0);
    return (bits & (source_.mask[id >> 5] >> (id & 31))) == 0 ? Broadcast(-kInfinity) : logits;
  }

  static void Fill(float* block) {
    for (int i = 0; i < kBlock; i += kLanes) Store(block + i, Broadcast(-kInfinity));
  }

  static float MaxOrInfinity(const float* block) {
    Floats most = Broadcast(-kInfinity);
    Ints is_nan = {};
    for (int i = 0; i < kBlock; i += kLanes) {
      const auto logits = Load<Floats>(block + i);
      most = Max(most, logits);
      is_nan |= ~(logits <= kInfinity);
    }
    return TrueLanes(is_nan) != 0 ? kInfinity : Flush(MaxOfLanes(most));
  }

  void ForgetCopies() {
    places_.assign(num_blocks(), kNoCopy);
    if (copies_.size() < places_.size()) copies_.resize(places_.size());
    num_copies_ = 0;
  }

  // Where a block's copy lies, or is to lie.
  float* Copy(int32_t b) {
    if (places_[b] == kNoCopy) places_[b] = num_copies_++;
    return copies_[places_[b]].logits;
  }

  // Calls `use` with the caller's row, as a pointer of its own type.
  template <typename Use>
  auto WithValues(Use use) const -> decltype(use(static_cast<const float*>(nullptr))) {
    switch (source_.dtype) {
      case Dtype::kBfloat16:
        return use(static_cast<const Bfloat16*>(source_.values) + source_.offset);
      case Dtype::kFloat16:
        return use(static_cast<const Float16*>(source_.values) + source_.offset);
      default:
        return use(static_cast<const float*>(source_.values) + source_.offset);
    }
  }

  // The vector of the caller's logits from `id` on, where the row may end within it.
  template <typename T>
  Floats WidenUpToEnd(const T* values, int64_t id) const {
    if (id + kLanes <= size()) return Widen(values + id);
    T last[kLanes] = {};
    if (id < size()) std::copy(values + id, values + size(), last);
    return Iota(static_cast<int32_t>(id)) < size() ? Widen(last) : Broadcast(-kInfinity);
  }

  // Copies a block of the caller's logits, widened and masked.
  __attribute__((noinline)) const float* Unpacked(int32_t b) {
    float* block = Copy(b);
    const int64_t first = FirstId(b);
    WithValues([&](const auto* values) {
      if (IsWhole(b)) {
        for (int i = 0; i < kBlock; i += kLanes) Store(block + i, Widen(values + first + i));
      } else {
        for (int i = 0; i < kBlock; i += kLanes) Store(block + i, WidenUpToEnd(values, first + i));
      }
    });
    if (source_.mask != nullptr) {
      const int64_t count = std::min<int64_t>(kBlock, size() - first);
      for (int i = 0; i < count; i += kLanes) Store(block + i, Masked(Load<Floats>(block + i), first + i));
    }
    return block;
  }

  template <typename T>
  bool IsHealthy(const T* values, int64_t first) const {
    Ints healthy = ~Ints{};
    for (int64_t id = first; id < size(); id += kLanes) healthy &= WidenUpToEnd(values, id) < kInfinity;
    return TrueLanes(~healthy) == 0;
  }

  // The maximum of a whole block. It also adds the block's logits to `sum`.
  template <bool kIsMasked, typename T>
  float ScanBlock(const T* values, int32_t b, Floats& sum) const {
    const T* block = values + FirstId(b);
    Floats sums = {};
    Floats most = Broadcast(-kInfinity);
#pragma GCC unroll 2
    for (int i = 0; i < kBlock;
         i += 2 * kLanes) {  // In pairs, to halve the chains of dependent instructions.
      Floats one = Widen(block + i);
      Floats other = Widen(block + i + kLanes);
      sums += one + other;
      if (kIsMasked) {
        one = Masked(one, FirstId(b) + i);
        other = Masked(other, FirstId(b) + i + kLanes);
      }
      most = Max(most, Max(one, other));
    }
    sum += sums;
    return MaxOfLanes(most);
  }

  template <typename T>
  bool Scan(const T* values) {
    const int32_t whole = size() / kBlock;
    Floats sum = {};
    // One core gets half as much again from memory if it reads four parts of the row side by side.
    const int32_t part = (whole + 3) / 4;
    for (int32_t first = 0; first < part; ++first) {
      for (int32_t b = first; b < whole; b += part) {
        maxima_[b] = IsMasked(b) ? ScanBlock<true>(values, b, sum) : ScanBlock<false>(values, b, sum);
      }
    }
    for (int32_t b = 0; b < whole; b += kLanes) Store(&maxima_[b], Flush(Load<Floats>(&maxima_[b])));
    if (whole < num_blocks()) maxima_[whole] = MaxOrInfinity(Unpacked(whole));
    // A sum with a term of NaN or +inf is NaN or +inf. So is one that overflowed, so such a row is read
    // again.
    const bool is_suspect = TrueLanes(~(sum < kInfinity)) != 0;
    return IsHealthy(values, is_suspect ? 0 : FirstId(whole));
  }

  Storage empty_ = {};
  Source source_ = {};
  std::vector<float> maxima_;
  std::vector<int32_t> places_;  // Of each block in `copies_`.
  std::vector<Storage> copies_;
  int32_t num_copies_ = 0;
};

}  // namespace jaxsample::JAXSAMPLE_LEVEL
