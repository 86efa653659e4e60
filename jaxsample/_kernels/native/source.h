// One row of the caller's logits, read in blocks of 128 ids: widened to float32, and masked.
#pragma once

#include "arithmetic.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

constexpr int kBlock = 128;

// The flushed maximum of a block, or +inf if it holds NaN.
inline float MaxOrInfinity(const float* block) {
  Floats most = Broadcast(-kInfinity);
  Ints is_nan = {};
  for (int i = 0; i < kBlock; i += kLanes) {
    const auto logits = Load<Floats>(block + i);
    most = Max(most, logits);
    is_nan |= ~(logits <= kInfinity);
  }
  return TrueLanes(is_nan) != 0 ? kInfinity : Flush(MaxOfLanes(most));
}

class Source {
 public:
  Source() = default;
  Source(const Logits& logits, int64_t r)
      : values_(logits.values),
        offset_(r * logits.width),
        dtype_(logits.dtype),
        mask_(logits.mask ? logits.mask[r] : nullptr),
        size_(logits.vocab_size) {}

  Source Unmasked() const {
    Source unmasked = *this;
    unmasked.mask_ = nullptr;
    return unmasked;
  }

  int32_t size() const { return size_; }

  // Writes each block's flushed maximum, with room for whole vectors of them. Returns whether the row is free
  // of NaN and +inf before the mask.
  bool Scan(float* maxima) const {
    return WithValues([&](const auto* values) { return Scan(values, maxima); });
  }

  // A block where it lies, or null if it needs `Unpack`.
  const float* InPlace(int32_t b) const {
    if (dtype_ != Dtype::kFloat32 || !IsWhole(b) || IsMasked(b)) return nullptr;
    return static_cast<const float*>(values_) + offset_ + FirstId(b);
  }

  // Copies a block, with -inf for the ids past the vocabulary.
  __attribute__((noinline)) void Unpack(int32_t b, float* block) const {
    const int64_t first = FirstId(b);
    WithValues([&](const auto* values) {
      if (IsWhole(b)) {
        for (int i = 0; i < kBlock; i += kLanes) Store(block + i, Widen(values + first + i));
      } else {
        for (int i = 0; i < kBlock; i += kLanes) Store(block + i, WidenUpToEnd(values, first + i));
      }
    });
    if (mask_ != nullptr) {
      const int64_t count = std::min<int64_t>(kBlock, size_ - first);
      for (int i = 0; i < count; i += kLanes) Store(block + i, Masked(Load<Floats>(block + i), first + i));
    }
  }

 private:
  static int64_t FirstId(int32_t b) { return int64_t{b} * kBlock; }
  bool IsWhole(int32_t b) const { return b < size_ / kBlock; }

  bool IsMasked(int32_t b) const {
    if (mask_ == nullptr) return false;
    const int32_t* words = mask_ + FirstId(b) / 32;
    return (words[0] & words[1] & words[2] & words[3]) != -1;
  }

  // The vector of logits from `id` on, after the mask.
  Floats Masked(Floats logits, int64_t id) const {
    const Ints bits = (Ints{} + 1) << Iota(0);
    return (bits & (mask_[id >> 5] >> (id & 31))) == 0 ? Broadcast(-kInfinity) : logits;
  }

  // Calls `use` with the caller's row, as a pointer of its own type.
  template <typename Use>
  auto WithValues(Use use) const -> decltype(use(static_cast<const float*>(nullptr))) {
    switch (dtype_) {
      case Dtype::kBfloat16:
        return use(static_cast<const Bfloat16*>(values_) + offset_);
      case Dtype::kFloat16:
        return use(static_cast<const Float16*>(values_) + offset_);
      default:
        return use(static_cast<const float*>(values_) + offset_);
    }
  }

  // The vector of the caller's logits from `id` on, where the row may end within it.
  template <typename T>
  Floats WidenUpToEnd(const T* values, int64_t id) const {
    if (id + kLanes <= size_) return Widen(values + id);
    T last[kLanes] = {};
    if (id < size_) std::copy(values + id, values + size_, last);
    return Iota(static_cast<int32_t>(id)) < size_ ? Widen(last) : Broadcast(-kInfinity);
  }

  template <typename T>
  bool IsHealthy(const T* values, int64_t first) const {
    Ints healthy = ~Ints{};
    for (int64_t id = first; id < size_; id += kLanes) healthy &= WidenUpToEnd(values, id) < kInfinity;
    return TrueLanes(~healthy) == 0;
  }

  // The maximum of a whole block. It also adds the block's logits to `sum`.
  template <bool kIsMasked, typename T>
  float ScanBlock(const T* values, int32_t b, Floats& sum) const {
    const T* block = values + FirstId(b);
    Floats sums = {};
    Floats most = Broadcast(-kInfinity);
    // The vectors go in pairs, which halves the chains of dependent instructions.
#pragma GCC unroll 2
    for (int i = 0; i < kBlock; i += 2 * kLanes) {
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
  bool Scan(const T* values, float* maxima) const {
    const int32_t whole = size_ / kBlock;
    Floats sum = {};
    // One core gets about 50% more from memory if it reads four parts of the row side by side.
    const int32_t part = (whole + 3) / 4;
    for (int32_t first = 0; first < part; ++first) {
      for (int32_t b = first; b < whole; b += part) {
        maxima[b] = IsMasked(b) ? ScanBlock<true>(values, b, sum) : ScanBlock<false>(values, b, sum);
      }
    }
    for (int32_t b = 0; b < whole; b += kLanes) Store(maxima + b, Flush(Load<Floats>(maxima + b)));
    if (FirstId(whole) < size_) {
      float last[kBlock];
      Unpack(whole, last);
      maxima[whole] = MaxOrInfinity(last);
    }
    // A sum with a term of NaN or +inf is NaN or +inf. But it may only have overflowed, so we look again.
    const bool is_suspect = TrueLanes(~(sum < kInfinity)) != 0;
    return IsHealthy(values, is_suspect ? 0 : FirstId(whole));
  }

  const void* values_ = nullptr;
  int64_t offset_ = 0;
  Dtype dtype_ = Dtype::kFloat32;
  const int32_t* mask_ = nullptr;
  int32_t size_ = 0;
};

}  // namespace jaxsample::JAXSAMPLE_LEVEL
