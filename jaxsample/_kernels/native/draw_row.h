// The steps of one row's draw, in order: read, edit, cut, choose and report.
#pragma once

#include "choice.h"
#include "cuts.h"
#include "edits.h"
#include "reports.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

// The memory that a thread reuses from row to row.
struct Workspace {
  Row row;
  Row raw_row;  // Without the edits: for raw logprobs, and after them for `kept_logmass`.
  Editor editor;
  FirstTokens first_tokens;
  Cutter cutter;
  InverseCdf inverse_cdf;
};

class RowDraw {
 public:
  RowDraw(const Call& call, int64_t r, Workspace& work) : call_(call), r_(r), work_(work), row_(work.row) {}

  // Writes the token and the reports of a row whose status is still OK, unless the row fails.
  Status Run() {
    if (!row_.Read(Source(call_.logits, r_))) return Status::kInvalidLogits;
    if (WantsRanking() && !call_.ranking.processed) work_.raw_row.ReadLike(row_);
    work_.editor.Apply(call_.logits.edits, r_, row_);
    const float top = row_.Top();
    if (top == kInfinity) return Status::kInvalidLogits;
    if (top == -kInfinity) return Status::kAllMasked;
    scaling_ = {call_.filters.temperature[r_], {top, call_.filters.scale[r_]}, FirstId(row_, top)};

    const int32_t drawn = IsRandom() ? CutAndChoose() : scaling_.first;
    call_.tokens[r_] = call_.forced != nullptr && call_.forced[r_] >= 0 ? call_.forced[r_] : drawn;
    Report(call_.tokens[r_]);
    return Status::kOk;
  }

 private:
  bool IsRandom() const {
    return call_.filters.is_random[r_] && std::isnormal(scaling_.depth.scale) && scaling_.depth.scale > 0;
  }
  bool WantsRanking() const { return call_.ranking.count != nullptr && call_.ranking.count[r_] >= 0; }

  bool WantsSurprise() const {
    return call_.surprise != nullptr && call_.wants_surprise != nullptr && call_.wants_surprise[r_];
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
           (WantsRanking() && call_.ranking.processed) || WantsSurprise();
  }

  // Once the scaling is final, the winner of a race before a cut also wins after it, if it is kept. It
  // usually is, and that is quicker to check than the cut is to make. The race is always at the final
  // temperature, also before a cut that sees the row at 1.
  int32_t CutAndChoose() {
    Cutter& cutter = work_.cutter;
    const bool may_race_early = !NeedsKeptSet();
    int32_t winner = -1;
    for (cutter.Start(call_.filters, r_); !cutter.IsDone();
         cutter.MakeNext(row_, scaling_, work_.first_tokens)) {
      if (may_race_early && cutter.IsSettled() && IsWorthRacingBefore(cutter.Next())) {
        if (!IsKept(winner)) winner = Choose();
        if (winner == scaling_.first || cutter.RestSurelyKeeps(row_, scaling_, TokenAt(row_, winner))) {
          return winner;
        }
      }
    }
    return IsKept(winner) ? winner : Choose();
  }

  // A fixed depth costs almost nothing, and spares the race most of the row. So does a small count. That
  // matters with another noise than our own, whose race cannot skip blocks as well.
  bool IsWorthRacingBefore(const Cut& cut) const {
    if (IsFixedDepth(cut)) return false;
    return HasOwnNoise() || cut.form == Form::kKeepMass ||
           (cut.form == Form::kKeepCount && cut.count[r_] > row_.num_blocks());
  }

  int32_t Choose() {
    const Randomness& source = call_.randomness;
    const Depth depth = scaling_.depth;
    const int32_t first = scaling_.first;
    if (IsMarked()) return Race(row_, depth, first, WatermarkNoise(source.watermark_words[r_]));
    if (source.key) return Race(row_, depth, first, BlockNoise(source.key[r_]));
    if (source.vllm_words) return Race(row_, depth, first, VllmNoise(source.vllm_words[r_]));
    if (source.uniform != nullptr) return work_.inverse_cdf.Choose(row_, depth, source.uniform[r_]);
    return first;
  }

  void Report(int32_t token) {
    const float temperature = scaling_.temperature;
    if (WantsRanking() && call_.ranking.processed) {
      ReportRanking(call_.ranking, r_, row_, temperature, token, work_.first_tokens);
    } else if (WantsRanking()) {
      ReportRanking(call_.ranking, r_, work_.raw_row, 1, token, work_.first_tokens);
    }
    if (call_.stats.logprob != nullptr && IsRandom()) {
      ReportStats(call_.stats, r_, row_, temperature, token);
      if (call_.stats.kept_logmass != nullptr) {
        ReportKeptSet(call_, r_, row_, temperature, work_.first_tokens, work_.raw_row);
      }
    } else if (call_.stats.logprob != nullptr) {
      ReportGreedyStats(call_.stats, r_, scaling_.first, token);
    }
    if (call_.kept) ReportKept(call_.kept[r_], row_);
    if (call_.temperature != nullptr) call_.temperature[r_] = temperature;
    if (WantsSurprise() && IsRandom()) call_.surprise[r_] = SurpriseOf(row_, scaling_.depth, token);
  }

  const Call& call_;
  int64_t r_;
  Workspace& work_;
  Row& row_;
  Scaling scaling_;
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
