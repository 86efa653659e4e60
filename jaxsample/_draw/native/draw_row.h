// The steps of one row's draw, in order: read, edit, filter, choose and report.
#pragma once

#include "choice.h"
#include "cutoffs.h"
#include "dynamic_temperature.h"
#include "edits.h"
#include "filters.h"
#include "reports.h"
#include "top_n_sigma.h"
#include "top_p.h"
#include "typical.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

// The memory that a thread reuses from row to row.
struct Workspace {
  Row row;
  Row raw_row;  // Only masked, for raw logprobs.
  Editor editor;
  FirstTokens first_tokens;
  TopP top_p;
  Typical typical;
  std::vector<Token> top_choices;
  InverseCdf inverse_cdf;
};

class RowDraw {
 public:
  RowDraw(const Call& call, int64_t r, Workspace& work) : call_(call), r_(r), work_(work), row_(work.row) {}

  // Writes the token and the reports of a row whose status is still OK, unless the row fails.
  Status Run() {
    if (!row_.Read(call_.logits, r_)) return Status::kInvalidLogits;
    if (WantsRanking() && !call_.ranking.processed) work_.raw_row.ReadLike(row_);
    work_.editor.Apply(call_.logits.edits, r_, row_);
    temperature_ = call_.filters.temperature[r_];
    depth_ = {row_.Top(), call_.filters.scale[r_]};
    if (depth_.top == kInfinity) return Status::kInvalidLogits;
    if (depth_.top == -kInfinity) return Status::kAllMasked;
    first_ = FirstId(row_, depth_.top);

    const int32_t drawn = IsRandom() ? FilterAndChoose() : first_;
    call_.tokens[r_] = call_.forced != nullptr && call_.forced[r_] >= 0 ? call_.forced[r_] : drawn;
    Report(call_.tokens[r_]);
    return Status::kOk;
  }

 private:
  bool IsRandom() const {
    return call_.filters.is_random[r_] && std::isnormal(depth_.scale) && depth_.scale > 0;
  }
  bool WantsRanking() const { return call_.ranking.count != nullptr && call_.ranking.count[r_] >= 0; }

  bool WantsSurprise() const { return call_.surprise != nullptr && Setting(call_.wants_surprise, false); }

  // This row's value of a setting that the call may lack.
  template <typename T>
  T Setting(const T* values, T off) const {
    return values == nullptr ? off : values[r_];
  }

  // The settings of the methods that follow top-p.
  struct LateFilters {
    int32_t typical_p;
    float epsilon_cutoff;
    float eta_cutoff;
    float xtc_threshold;
    float mirostat_mu;

    bool Any() const {
      return typical_p < kAllMass || epsilon_cutoff > 0 || eta_cutoff > 0 || xtc_threshold <= 0.5F ||
             mirostat_mu < kInfinity;
    }
  };

  LateFilters Late() const {
    const Methods& methods = call_.filters.methods;
    return {std::clamp(Setting(methods.typical_p, kAllMass), 0, kAllMass),
            Setting(methods.epsilon_cutoff, 0.0F), Setting(methods.eta_cutoff, 0.0F),
            Setting(methods.xtc_threshold, kInfinity), Setting(methods.mirostat_mu, kInfinity)};
  }

  bool IsKept(int32_t id) { return row_.At(id) > -kInfinity; }
  bool HasOwnNoise() const { return call_.randomness.key && !IsMarked(); }

  bool IsMarked() const {
    const Randomness& source = call_.randomness;
    return source.watermark_words && (source.is_marked == nullptr || source.is_marked[r_]);
  }

  // Whether anything but the race reads the kept set.
  bool NeedsKeptSet() const {
    return call_.randomness.uniform != nullptr || call_.stats.logprob != nullptr || call_.kept ||
           (WantsRanking() && call_.ranking.processed) || WantsSurprise() || Late().Any();
  }

  // Each filter is a step that narrows `row_`, and the choice and the reports see only what is left.
  int32_t FilterAndChoose() {
    const Filters& filters = call_.filters;
    ApplyEarlyMethods(filters.methods);
    if (filters.max_depth != nullptr && filters.max_depth[r_] < kInfinity) {
      CutMinP(row_, depth_, filters.max_depth[r_]);
    }
    const int32_t top_k = filters.top_k == nullptr ? 0 : filters.top_k[r_];
    const int32_t top_p = filters.top_p == nullptr ? kAllMass : std::clamp(filters.top_p[r_], 0, kAllMass);

    // The winner of a race before a cut also wins after it, if it is kept. It usually is, and that is quicker
    // to check than the cut is to make. But with another noise than our own, a small top-k is worth making
    // first, since it spares the race most of the row.
    const bool races_early = !NeedsKeptSet();
    int32_t winner = -1;
    if (top_k > 0) {
      if (races_early && (HasOwnNoise() || top_k > row_.num_blocks())) {
        winner = Choose();
        if (winner == first_) return winner;
        if (top_p == kAllMass && CountBefore(row_, TokenAt(row_, winner)) < top_k) return winner;
      }
      CutTopK(row_, top_k, work_.first_tokens);
    }
    if (top_p < kAllMass) {
      if (races_early) {
        if (!IsKept(winner)) winner = Choose();
        if (winner == first_ || TopPSurelyKeeps(row_, depth_, top_p, TokenAt(row_, winner))) return winner;
      }
      work_.top_p.Cut(row_, depth_, top_p);
    }
    ApplyLateFilters(Late());
    return IsKept(winner) ? winner : Choose();
  }

  void ApplyEarlyMethods(const Methods& methods) {
    if (const float n = Setting(methods.top_n_sigma, 0.0F); n > 0) CutTopNSigma(row_, depth_.top, n);
    if (const float range = Setting(methods.dynatemp_range, 0.0F); range > 0) {
      const float exponent = Setting(methods.dynatemp_exponent, 1.0F);
      temperature_ = DynamicTemperature(row_, depth_.top, temperature_, range, exponent);
      depth_.scale = ScaleOf(temperature_);
    }
  }

  void ApplyLateFilters(const LateFilters& late) {
    if (late.typical_p < kAllMass) {
      work_.typical.Cut(row_, depth_, late.typical_p);
      FindFirst();
    }
    if (late.epsilon_cutoff > 0) CutEpsilon(row_, depth_, late.epsilon_cutoff);
    if (late.eta_cutoff > 0) CutEta(row_, depth_, late.eta_cutoff);
    if (late.xtc_threshold <= 0.5F) {
      CutTopChoices(row_, depth_, late.xtc_threshold, work_.top_choices);
      FindFirst();
    }
    if (late.mirostat_mu < kInfinity) CutMirostat(row_, depth_, late.mirostat_mu);
  }

  // After a filter that can cut the first token, depths count from the new one.
  void FindFirst() {
    depth_.top = row_.Top();
    first_ = FirstId(row_, depth_.top);
  }

  int32_t Choose() {
    const Randomness& source = call_.randomness;
    if (IsMarked()) {
      return Race(row_, depth_, first_, WatermarkNoise(source.watermark_words[r_]));
    }
    if (source.key) return Race(row_, depth_, first_, BlockNoise(source.key[r_]));
    if (source.vllm_words) return Race(row_, depth_, first_, VllmNoise(source.vllm_words[r_]));
    if (source.uniform != nullptr) return work_.inverse_cdf.Choose(row_, depth_, source.uniform[r_]);
    return first_;
  }

  void Report(int32_t token) {
    if (WantsRanking() && call_.ranking.processed) {
      ReportRanking(call_.ranking, r_, row_, temperature_, token, work_.first_tokens);
    } else if (WantsRanking()) {
      ReportRanking(call_.ranking, r_, work_.raw_row, 1, token, work_.first_tokens);
    }
    if (call_.stats.logprob != nullptr && IsRandom()) {
      ReportStats(call_.stats, r_, row_, temperature_, token, work_.first_tokens);
    } else if (call_.stats.logprob != nullptr) {
      ReportGreedyStats(call_.stats, r_, first_, token);
    }
    if (call_.kept) ReportKept(call_.kept[r_], row_);
    if (call_.temperature != nullptr) call_.temperature[r_] = temperature_;
    if (WantsSurprise() && IsRandom()) call_.surprise[r_] = SurpriseOf(row_, depth_, token);
  }

  const Call& call_;
  int64_t r_;
  Workspace& work_;
  Row& row_;
  float temperature_ = 1;
  Depth depth_ = {};
  int32_t first_ = 0;
};

inline void DrawRow(const Call& call, int64_t r) {
  static thread_local std::vector<Workspace> workspace(
      1);  // On the heap, to keep every thread's block small.
  call.tokens[r] = 0;
  call.status[r] = call.status_before[r];
  ClearReports(call, r);
  if (call.status[r] == static_cast<int32_t>(Status::kOk)) {
    call.status[r] = static_cast<int32_t>(RowDraw(call, r, workspace[0]).Run());
  }
}

}  // namespace jaxsample::JAXSAMPLE_LEVEL
