// One row's list of cuts. A cut puts the tokens that it takes at -inf, so the row itself is the kept set.
#pragma once

#include "drop_head.h"
#include "dynamic_temperature.h"
#include "keep_depth.h"
#include "keep_mass.h"
#include "keep_sigmas.h"
#include "keep_typical.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

// What a race needs besides the row. Some cuts change it.
struct Scaling {
  float temperature = 1;
  Depth depth = {};   // From the greatest logit that is left, at that temperature.
  int32_t first = 0;  // The id of that logit.
};

// Makes the cuts that a row uses, one at a time and in the row's own order.
class Cutter {
 public:
  void Start(const Filters& filters, int64_t r) {
    r_ = r;
    next_ = num_unsettling_ = 0;
    steps_.clear();
    bool is_scaled = false;
    const auto count = static_cast<int64_t>(filters.cuts.size());
    for (int64_t i = 0; i < count; ++i) {
      const Cut& cut =
          filters.cuts[filters.order ? std::clamp<int64_t>(filters.order[r][i], 0, count - 1) : i];
      if (cut.used != nullptr && cut.used[r]) {
        steps_.push_back({&cut, is_scaled});
        if (ChangesScaling(cut.form)) num_unsettling_ = steps_.size();
      }
      is_scaled = is_scaled || cut.form == Form::kRescale;
    }
  }

  bool IsDone() const { return next_ == steps_.size(); }
  const Cut& Next() const { return *steps_[next_].cut; }

  // Whether the `Scaling` is final: the cuts that remain keep the first token, and the temperature.
  bool IsSettled() const { return next_ >= num_unsettling_; }

  void MakeNext(Row& row, Scaling& scaling, FirstTokens& first_tokens) {
    const Step& step = steps_[next_++];
    const Cut& cut = *step.cut;
    const Depth depth = DepthAt(step, scaling);
    switch (cut.form) {
      case Form::kRescale:
        scaling.temperature =
            DynamicTemperature(row, depth.top, scaling.temperature, cut.spread[r_], cut.exponent[r_]);
        scaling.depth.scale = ScaleOf(scaling.temperature);
        return;
      case Form::kKeepDepth:
        return KeepDepth(cut, r_, row, depth);
      case Form::kKeepCount:
        if (Count(cut) < row.size()) KeepThrough(row, first_tokens.Last(row, Count(cut)));
        return;
      case Form::kKeepMass:
        return keep_mass_.Apply(row, depth, Numerator(cut));
      case Form::kKeepSigmas:
        return KeepSigmas(row, depth.top, cut.sigmas[r_]);
      case Form::kKeepTypical:
        keep_typical_.Apply(row, depth, Numerator(cut));
        return FindFirst(row, scaling);
      case Form::kDropHead:
        DropHead(cut, r_, row, depth, head_);
        return FindFirst(row, scaling);
    }
  }

  // Whether all the cuts that remain are sure to keep a token, as far as one can tell without making any.
  //
  // Neither a token's depth nor its rank changes when later tokens go, so those can be checked ahead. A share
  // of the mass depends on the cuts before it, and can be checked only when it is next.
  bool RestSurelyKeeps(Row& row, const Scaling& scaling, Token token) const {
    for (size_t i = next_; i < steps_.size(); ++i) {
      const Cut& cut = *steps_[i].cut;
      const bool is_next_mass = i == next_ && cut.form == Form::kKeepMass;
      if (!is_next_mass && !IsFixedDepth(cut) && cut.form != Form::kKeepCount) return false;
    }
    // Backwards, so that the mass, which costs most, comes last.
    for (size_t i = steps_.size(); i > next_; --i) {
      if (!SurelyKeeps(steps_[i - 1], row, scaling, token)) return false;
    }
    return true;
  }

 private:
  struct Step {
    const Cut* cut;
    bool is_scaled;  // Whether it comes after the temperature.
  };

  static bool ChangesScaling(Form form) {
    return form == Form::kRescale || form == Form::kKeepTypical || form == Form::kDropHead;
  }

  static Depth DepthAt(const Step& step, const Scaling& scaling) {
    return step.is_scaled ? scaling.depth : Depth{scaling.depth.top, ScaleOf(1)};
  }

  static void FindFirst(Row& row, Scaling& scaling) {
    scaling.depth.top = row.Top();
    scaling.first = FirstId(row, scaling.depth.top);
  }

  int32_t Count(const Cut& cut) const { return std::max(cut.count[r_], 1); }
  uint32_t Numerator(const Cut& cut) const { return std::clamp(cut.numerator[r_], 0, kAllMass - 1); }

  bool SurelyKeeps(const Step& step, Row& row, const Scaling& scaling, Token token) const {
    const Cut& cut = *step.cut;
    const Depth depth = DepthAt(step, scaling);
    if (cut.form == Form::kKeepMass) return MassSurelyKeeps(row, depth, Numerator(cut), token);
    if (cut.form == Form::kKeepCount) return CountBefore(row, token) < Count(cut);
    return depth(Broadcast(LogitOf(token)))[0] <= cut.depth[r_];
  }

  int64_t r_ = 0;
  std::vector<Step> steps_;
  size_t next_ = 0;
  size_t num_unsettling_ = 0;  // How many steps there are, up to the last that can change the `Scaling`.

  KeepMass keep_mass_;
  KeepTypical keep_typical_;
  std::vector<Token> head_;
};

}  // namespace jaxsample::JAXSAMPLE_LEVEL
