// Vectors as wide as the instruction set's registers. Only this file depends on the processor.
#pragma once

#include "prelude.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

constexpr int kLanes = JAXSAMPLE_LANES;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));  // A comparison gives -1 or 0 in each lane.
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Longs = uint64_t __attribute__((vector_size(4 * kLanes)));
using Doubles = double __attribute__((vector_size(4 * kLanes)));
using HalfFloats = float __attribute__((vector_size(2 * kLanes)));
using HalfWords = uint16_t __attribute__((vector_size(2 * kLanes)));

// A polynomial is one long chain of dependent instructions. To keep a processor busy, the hot ones are worked
// out for a group of vectors side by side.
constexpr int kGroup = 4;
template <typename T>
using Group = std::array<T, kGroup>;

template <typename To, typename From>
inline To Load(const From* source) {
  To result;
  std::memcpy(&result, source, sizeof result);
  return result;
}

template <typename To, typename From>
inline void Store(To* target, From value) {
  std::memcpy(target, &value, sizeof value);
}

template <typename To, typename From>
inline To BitCast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return Load<To>(&value);
}

inline Floats Broadcast(float x) { return x - Floats{}; }
inline Floats ToFloats(Ints x) { return __builtin_convertvector(x, Floats); }
inline Ints Truncate(Floats x) { return __builtin_convertvector(x, Ints); }

// `first`, `first + 1` and so on.
inline Ints Iota(int32_t first) {
  static constexpr int32_t kSteps[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Load<Ints>(kSteps) + first;
}

// These two give `b` if either is NaN.
template <typename T>
inline T Max(T a, T b) {
  return a > b ? a : b;
}

template <typename T>
inline T Min(T a, T b) {
  return a < b ? a : b;
}

// GCC does not find these instructions when an operand is a constant.
#if JAXSAMPLE_LANES == 16
inline Floats Max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Floats Min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
#elif JAXSAMPLE_LANES == 8
inline Floats Max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats Min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
#elif defined(__x86_64__)
inline Floats Max(Floats a, Floats b) { return _mm_max_ps(a, b); }
inline Floats Min(Floats a, Floats b) { return _mm_min_ps(a, b); }
#endif

inline float MaxOfLanes(Floats x) {
  using Four = float __attribute__((vector_size(16)));
  const auto parts = BitCast<std::array<Four, kLanes / 4>>(x);
  Four most = parts[0];
  for (int i = 1; i < kLanes / 4; ++i) most = Max(most, parts[i]);
  most = Max(most, Four{most[2], most[3], most[0], most[1]});
  return Max(most[0], most[1]);
}

inline int32_t SumOfLanes(Ints x) {
  using Four = int32_t __attribute__((vector_size(16)));
  Four total = {};
  for (const Four part : BitCast<std::array<Four, kLanes / 4>>(x)) total += part;
  total += Four{total[2], total[3], total[0], total[1]};
  return total[0] + total[1];
}

inline double SumOfLanes(Doubles x) {
  double total = 0;
  for (int i = 0; i < kLanes / 2; ++i) total += x[i];
  return total;
}

inline Doubles SumOfHalves(Floats x) {
  const auto halves = BitCast<std::array<HalfFloats, 2>>(x);
  return __builtin_convertvector(halves[0] + halves[1], Doubles);
}

// One bit for each lane of a comparison's result.
inline uint32_t TrueLanes(Ints condition) {
#if JAXSAMPLE_LANES == 16
  return _mm512_movepi32_mask(BitCast<__m512i>(condition));
#elif JAXSAMPLE_LANES == 8
  return _mm256_movemask_ps(BitCast<__m256>(condition));
#elif defined(__x86_64__)
  return _mm_movemask_ps(BitCast<__m128>(condition));
#else
  return SumOfLanes(condition & Ints{1, 2, 4, 8});
#endif
}

// Calls `visit` with the place of each set bit, from the lowest.
template <typename Visit>
inline void ForEachBit(uint64_t bits, Visit visit) {
  for (; bits != 0; bits &= bits - 1) visit(__builtin_ctzll(bits));
}

// The 64-bit product of the lower halves of each lane.
inline Longs WideProduct(Longs x, Longs y) {
#if JAXSAMPLE_LANES == 16
  return BitCast<Longs>(_mm512_mul_epu32(BitCast<__m512i>(x), BitCast<__m512i>(y)));
#elif JAXSAMPLE_LANES == 8
  return BitCast<Longs>(_mm256_mul_epu32(BitCast<__m256i>(x), BitCast<__m256i>(y)));
#elif defined(__x86_64__)
  return BitCast<Longs>(_mm_mul_epu32(BitCast<__m128i>(x), BitCast<__m128i>(y)));
#else
  return (x & 0xFFFFFFFF) * (y & 0xFFFFFFFF);
#endif
}

inline Longs WideProduct(Longs x, uint32_t factor) { return WideProduct(x, Longs{} + factor); }

enum class Bfloat16 : uint16_t {};
enum class Float16 : uint16_t {};

// Reads `kLanes` numbers as float32, exactly.
inline Floats Widen(const float* source) { return Load<Floats>(source); }

inline Floats Widen(const Bfloat16* source) {
#if JAXSAMPLE_LANES == 16
  return BitCast<Floats>(BitCast<Words>(_mm512_cvtepu16_epi32(Load<__m256i>(source))) << 16);
#elif JAXSAMPLE_LANES == 8
  return BitCast<Floats>(BitCast<Words>(_mm256_cvtepu16_epi32(Load<__m128i>(source))) << 16);
#else
  return BitCast<Floats>(__builtin_convertvector(Load<HalfWords>(source), Words) << 16);
#endif
}

inline Floats Widen(const Float16* source) {
#if JAXSAMPLE_LANES == 16
  return _mm512_cvtph_ps(Load<__m256i>(source));
#elif JAXSAMPLE_LANES == 8
  return _mm256_cvtph_ps(Load<__m128i>(source));
#else
  const Ints bits = __builtin_convertvector(Load<HalfWords>(source), Ints);
  const Ints size = bits & 0x7FFF;
  const Ints normal = (size << 13) + (112 << 23) + ((size >= 0x7C00) & (112 << 23));
  const Floats magnitude = size < 0x400 ? ToFloats(size) * 0x1p-24F : BitCast<Floats>(normal);
  return bits > 0x7FFF ? -magnitude : magnitude;
#endif
}

}  // namespace jaxsample::JAXSAMPLE_LEVEL
