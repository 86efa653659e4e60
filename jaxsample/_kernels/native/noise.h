// The three noises of the race. Each gives every id an exponential `E`, and has these members:
//
//   BlockFloor(blocks)   is under log2(E) for every id of each block.
//   Enter(b)             prepares for the ids of block `b`, which the other three then take.
//   Bits(ids)            gives the ids' random bits.
//   Floor(bits, ids)     is under log2(E), and is much cheaper.
//   Log2Noise(bits, ids) is log2(E).
#pragma once

#include "row.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

template <typename T>
inline T Rotate(T x, int places) {
  return x << places | x >> (32 - places);
}

// A number under `log2(-log2(1 - u))` for every `u >= word / 2**32`. That exponential is at least
// `u * log2(e)`, and the bits of a float, read as a fixed-point number, are at most 127 more than its log2.
// This gives 0.528 - 31 - 127, and the other 0.028 is far more than all rounding errors together.
inline Floats FloorOfExponential(Words words) {
  return ToFloats(BitCast<Ints>(ToFloats(BitCast<Ints>(words >> 1)))) * 0x1p-23F - 157.5F;
}

// noise.py. A block's least noise comes first, and every id but the one that holds it adds its own.
class BlockNoise {
 public:
  explicit BlockNoise(const uint32_t* key) : keys_{key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDA} {}

  Floats BlockFloor(Ints blocks) const {
    return FloorOfExponential(Threefry(kBlockTag, BitCast<Words>(blocks)).x) - 7;
  }

  void Enter(int32_t b) {
    const Pair<uint32_t> pair = Threefry(kBlockTag, static_cast<uint32_t>(b));
    block_word_ = pair.x;
    holder_ = b * kBlock + static_cast<int32_t>(pair.y % kBlock);
  }

  Words Bits(Ints ids) const { return Threefry(kTokenTag, BitCast<Words>(ids)).x; }
  Floats Floor(Words bits, Ints ids) const { return FloorOfExponential(ids == holder_ ? Words{} : bits); }

  Floats Log2Noise(Words bits, Ints ids) const {
    const Floats least = Guard(Exponential(Words{} + block_word_) * (1.0F / kBlock));
    return Log2(ids == holder_ ? least : least + Exponential(bits));
  }

 private:
  static constexpr uint32_t kBlockTag = 0x6A730001;
  static constexpr uint32_t kTokenTag = 0x6A730002;

  template <typename T>
  struct Pair {
    T x;
    T y;
  };

  template <typename T>
  Pair<T> Threefry(uint32_t tag, T counter) const {
    constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
    T x = T{} + (tag + keys_[0]);
    T y = counter + keys_[1];
#pragma GCC unroll 20
    for (uint32_t round = 0; round < 20; ++round) {
      x += y;
      y = Rotate(y, kRotations[round % 8]) ^ x;
      if (round % 4 == 3) {
        const uint32_t group = round / 4 + 1;
        x += keys_[group % 3];
        y += keys_[(group + 1) % 3] + group;
      }
    }
    return {x, y};
  }

  uint32_t keys_[3];
  uint32_t block_word_ = 0;
  int32_t holder_ = 0;
};

// vllm_noise.py: MurmurHash3 of three words and the id.
class VllmNoise {
 public:
  explicit VllmNoise(const uint32_t* words)
      : state_(Absorb(Absorb(Absorb(0, words[0]), words[1]), words[2])) {}

  static Floats BlockFloor(Ints /*blocks*/) { return Broadcast(-33); }  // `u` is at least 2**-33.
  static void Enter(int32_t /*b*/) {}

  Words Bits(Ints ids) const {
    Words hash = Absorb(state_, BitCast<Words>(ids)) ^ 16;
    hash = (hash ^ hash >> 16) * 0x85EBCA6B;
    hash = (hash ^ hash >> 13) * 0xC2B2AE35;
    return hash ^ hash >> 16;
  }

  static Floats Floor(Words bits, Ints /*ids*/) { return FloorOfExponential(bits); }
  static Floats Log2Noise(Words bits, Ints /*ids*/) { return Log2(Exponential(bits)); }

 private:
  template <typename T>
  static T Absorb(uint32_t state, T word) {
    return Rotate(state ^ (Rotate(word * 0xCC9E2D51, 15) * 0x1B873593), 13) * 5 + 0xE6546B64;
  }

  uint32_t state_;
};

// watermark_noise.py: `E = -log2(U)`, where one call of Philox gives `U` for four ids.
class WatermarkNoise {
 public:
  // From the key's two words and the state's four.
  explicit WatermarkNoise(const uint32_t* words) : words_(words) {}

  static Floats BlockFloor(Ints /*blocks*/) { return Broadcast(-24); }  // `1 - U` is at least 2**-24.

  void Enter(int32_t b) {
    for (int first = 0; first < kBlock / 4; first += kCalls) Philox(b * (kBlock / 4) + first);
  }

  Words Bits(Ints ids) const { return Load<Words>(&pairs_[ids[0] % kBlock / 2]); }
  static Floats Floor(Words bits, Ints /*ids*/) { return FloorOfExponential(~bits & 0xFFFFFF00); }

  static Floats Log2Noise(Words bits, Ints /*ids*/) {
    // Rounded to float32, `steps / (2**24 + 1)` is always the float just under `steps / 2**24`.
    const Floats steps = ToFloats(BitCast<Ints>(bits >> 8) + 1);
    return Log2(-Log2(BitCast<Floats>(BitCast<Ints>(steps) - (24 << 23) - 1)));
  }

 private:
  static constexpr int kVectors = 2;  // Side by side, to hide the products' latency.
  static constexpr int kCalls = kVectors * kLanes / 2;

  // Philox4x32-10 of `kCalls` counters. Each word is the lower half of a lane, and the upper half is ignored.
  void Philox(uint32_t first) {
    static constexpr uint64_t kSteps[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    struct State {
      Longs a, b, c, d;
    } states[kVectors];
    for (size_t v = 0; v < kVectors; ++v) {
      const Longs counters = Load<Longs>(kSteps + v * kLanes / 2) + first;
      states[v] = {counters, Longs{} + words_[2], Longs{} + words_[3], Longs{} + words_[4]};
    }
    Longs k0 = Longs{} + (words_[0] ^ words_[5]);
    Longs k1 = Longs{} + (words_[1] ^ 0x574D544B);
    for (int round = 0; round < 10; ++round, k0 += 0x9E3779B9, k1 += 0xBB67AE85) {
      for (State& s : states) {
        const Longs p = WideProduct(s.a, 0xD2511F53);
        const Longs q = WideProduct(s.c, 0xCD9E8D57);
        s = {q >> 32 ^ (s.b ^ k0), q, p >> 32 ^ (s.d ^ k1), p};
      }
    }
    uint64_t* pairs = &pairs_[size_t{2} * (first % (kBlock / 4))];
    for (const State& s : states) {
      const Longs ab = (s.a & 0xFFFFFFFF) | s.b << 32;
      const Longs cd = (s.c & 0xFFFFFFFF) | s.d << 32;
      for (int lane = 0; lane < kLanes / 2; ++lane) {
        *pairs++ = ab[lane];
        *pairs++ = cd[lane];
      }
    }
  }

  const uint32_t* words_;
  uint64_t pairs_[kBlock / 2] = {};  // The bits of two ids each. XLA's processors are little-endian.
};

}  // namespace jaxsample::JAXSAMPLE_LEVEL
