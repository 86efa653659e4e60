// One row of logits, as blocks of 128 ids with the greatest logit of each.
#pragma once

#include "source.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

// `is_unmasked` in depth.py.
inline Ints IsUnmasked(Floats logits, float top) { return top - logits <= 96.0F; }

// The caller's logits are read once, for the blocks' maxima, and later steps use those to skip most blocks. A
// block is copied only when it has to be widened, masked or changed. Ids past the vocabulary are at -inf.
class Row {
 public:
  Row() { std::fill_n(empty_.logits, kBlock, -kInfinity); }

  // Starts on a row of the caller's. Returns whether it was free of NaN and +inf before the mask.
  bool Read(const Source& source) {
    source_ = source;
    ForgetCopies();
    maxima_.assign(static_cast<size_t>(num_blocks() + kLanes - 1) / kLanes * kLanes, -kInfinity);
    return source_.Scan(maxima_.data());
  }

  // Starts on the same logits as a row that has not been changed yet.
  void ReadLike(const Row& other) {
    source_ = other.source_;
    ForgetCopies();
    maxima_ = other.maxima_;
  }

  int32_t size() const { return source_.size(); }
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
    if (const float* in_place = source_.InPlace(b)) return in_place;
    float* copy = Copy(b);
    source_.Unpack(b, copy);
    return copy;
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

  // Puts at -inf the tokens that are at -inf in another row of the same size.
  void KeepAsIn(Row& other) {
    for (size_t b = 0; b < maxima_.size(); ++b) {
      if (other.maxima_[b] == -kInfinity) maxima_[b] = -kInfinity;
    }
    KeepIf([&](Floats maxima) { return maxima > -kInfinity; },
           [&](Floats /*logits*/, Ints ids) {
             return Load<Floats>(other.Block(ids[0] / kBlock) + ids[0] % kBlock) > -kInfinity;
           });
  }

 private:
  struct alignas(64) Storage {
    float logits[kBlock];
  };
  static constexpr int32_t kNoCopy = -1;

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

  Storage empty_ = {};
  Source source_;
  std::vector<float> maxima_;
  std::vector<int32_t> places_;  // Of each block in `copies_`.
  std::vector<Storage> copies_;
  int32_t num_copies_ = 0;
};

}  // namespace jaxsample::JAXSAMPLE_LEVEL
