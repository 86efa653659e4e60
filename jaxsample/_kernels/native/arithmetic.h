// The frozen float32 arithmetic of docs/draw.md. No result depends on the processor's flush-to-zero mode.
#pragma once

#include "vectors.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr float kSmallestNormal = 0x1p-126F;
constexpr float kMasslessDepth = 41;
constexpr int32_t kAllMass = 1 << 24;  // The denominator of a share of the mass, and of a uniform number.

constexpr float kLog2Series[] = {0x1.715474p+0F, -0x1.715528p-1F, 0x1.ec7724p-2F, -0x1.70e2a8p-2F,
                                 0x1.25fd34p-2F, -0x1.fdb328p-3F, 0x1.df5196p-3F, -0x1.2a9f48p-3F};
constexpr float kExp2Series[] = {-0x1.62e3bcp-1F, 0x1.ebe392p-3F, -0x1.c4fef8p-5F, 0x1.2da7d6p-7F,
                                 -0x1.ef66d2p-11F};

inline float Flush(float x) { return std::fabs(x) < kSmallestNormal ? 0 : x; }
inline Floats Flush(Floats x) { return (BitCast<Ints>(x) & 0x7F800000) == 0 ? Floats{} : x; }

inline float Guard(float x) { return BitCast<float>(BitCast<int32_t>(x) & ~1); }
inline Floats Guard(Floats x) { return BitCast<Floats>(BitCast<Ints>(x) & ~1); }

// `flush(mul(a, b))`. Flush-to-zero mode would lose a product that rounds up to the smallest normal number.
inline float FlushedProduct(float a, float b) {
  const double exact = static_cast<double>(a) * b;
  if (std::fabs(exact) < 0x1p-126 - 0x1p-150) return 0;
  if (std::fabs(exact) < 0x1p-126) return exact < 0 ? -kSmallestNormal : kSmallestNormal;
  return Guard(a * b);
}

// `x` as `2**exponent * (1 + t)`.
struct Split {
  Ints exponent;
  Floats t;
};

inline Split SplitOf(Floats x) {
  const Ints exponent = (BitCast<Ints>(x) - 0x3F3504F3) >> 23;
  return {exponent, BitCast<Floats>(BitCast<Words>(x) - (BitCast<Words>(exponent) << 23)) - 1};
}

inline Floats Log2(const Split& x) {
  Floats series = Guard(x.t * kLog2Series[7]);
  for (int power = 6; power >= 0; --power) series = Guard(x.t * (series + kLog2Series[power]));
  return Guard(ToFloats(x.exponent) + series);
}

inline Floats Log2(Floats x) { return Log2(SplitOf(x)); }
inline float Log2(float x) { return Log2(Broadcast(x))[0]; }

inline float Reciprocal(float x) {
  auto y = BitCast<float>(0x7EF311C7U - BitCast<uint32_t>(x));
  for (int step = 0; step < 3; ++step) y = Guard(y * (2 - Guard(x * y)));
  return y;
}

// `log2(e) / temperature`, which turns a gap between logits into a depth.
inline float ScaleOf(float temperature) { return Guard(Reciprocal(temperature) * 0x1.715476p+0F); }

// An integer of up to 2**60, from its two halves of 30 bits.
inline float ToFloat(uint64_t n) {
  return Guard(Guard(static_cast<float>(n >> 30) * 0x1p30F) + static_cast<float>(n % (1 << 30)));
}

// `-log2(1 - u)`, for `u = (word + 1/2) / 2**32`.
inline Floats Exponential(Words words) {
  const auto bits = BitCast<Ints>(words);
  const Floats distance = Guard((ToFloats(bits < 0 ? ~bits : bits) + 0.5F) * 0x1p-32F);
  Split rest = SplitOf(bits < 0 ? distance : 1 - distance);
  rest.t = rest.exponent == 0 ? -distance : rest.t;
  return -Log2(rest);
}

// How many bits less likely than the `top` logit a logit is. It never falls as the logit falls.
struct Depth {
  float top;
  float scale;

  // The logits need no flush: a subnormal one is lost in the rounding of any gap that counts.
  Floats operator()(Floats logits) const {
    const Floats gap = top - logits;
    return Guard((gap < 0x1p-60F ? Floats{} : gap) * scale);
  }
};

// Integers of up to 40 bits, as `high * 2**20 + low`. Each half has room for the sum of 1024 of them.
struct Masses {
  Ints high;
  Ints low;

  uint64_t operator[](int lane) const { return (static_cast<uint64_t>(high[lane]) << 20) + low[lane]; }
  uint64_t Sum() const { return (static_cast<uint64_t>(SumOfLanes(high)) << 20) + SumOfLanes(low); }
  Masses Where(Ints condition) const { return {high & condition, low & condition}; }
  void operator+=(const Masses& other) {
    high += other.high;
    low += other.low;
  }
};

// The integer part of `2**20 * x`, for `x` up to 2**20.
inline Masses RoundedDown(Floats x) {
  const Ints high = Truncate(x);
  return {high, Truncate((x - ToFloats(high)) * 0x1p20F)};
}

// `2**(20 - depth)`. Each step after the series is exact.
template <size_t kCount>
inline std::array<Floats, kCount> ShiftedWeights(const std::array<Floats, kCount>& depths) {
  Ints whole[kCount];
  Floats fraction[kCount];
  Floats series[kCount];
  for (size_t i = 0; i < kCount; ++i) {
    const Floats depth = Min(depths[i], Broadcast(kMasslessDepth));
    whole[i] = Truncate(depth);
    fraction[i] = depth - ToFloats(whole[i]);
    series[i] = Guard(fraction[i] * kExp2Series[4]);
  }
  for (int power = 3; power >= 0; --power) {
    for (size_t i = 0; i < kCount; ++i) series[i] = Guard(fraction[i] * (series[i] + kExp2Series[power]));
  }
  std::array<Floats, kCount> weights;
  for (size_t i = 0; i < kCount; ++i) {
    weights[i] = BitCast<Floats>(BitCast<Ints>((series[i] + 1) * 0x1p20F) - (whole[i] << 23));
  }
  return weights;
}

// `2**(40 - depth)`, as an integer. The definition's floor of the mantissa does nothing, as that is at least
// 1/2.
template <size_t kCount>
inline std::array<Masses, kCount> Mass(const std::array<Floats, kCount>& depths) {
  const std::array<Floats, kCount> weights = ShiftedWeights(depths);
  std::array<Masses, kCount> masses;
  for (size_t i = 0; i < kCount; ++i) masses[i] = RoundedDown(weights[i]);
  return masses;
}

inline Masses Mass(Floats depth) { return Mass<1>({depth})[0]; }

// `total * numerator / 2**24`, rounded down or up.
inline uint64_t ShareRoundedDown(uint64_t total, uint32_t numerator) {
  return (total >> 24) * numerator + ((total % kAllMass * numerator) >> 24);
}

inline uint64_t ShareRoundedUp(uint64_t total, uint32_t numerator) {
  return total - ShareRoundedDown(total, kAllMass - numerator);
}

}  // namespace jaxsample::JAXSAMPLE_LEVEL
