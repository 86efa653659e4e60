// The operations of edits.py. Each costs in proportion to the length of the row's own list.
#pragma once

#include "repeats.h"
#include "row.h"

namespace jaxsample::JAXSAMPLE_LEVEL {

class Editor {
 public:
  // Makes the edits that row `r` uses.
  void Apply(const std::vector<Edit>& edits, int64_t r, Row& row) {
    for (const Edit& edit : edits) {
      if (edit.used[r]) Apply(edit, r, row);
    }
    row.Refresh();
  }

 private:
  struct Listed {
    int32_t id;
    int32_t place;  // Of its first occurrence in its segment.
    int32_t count;  // Of its occurrences, or of the ids in the longest repeat that it extends.
    float logit;    // Before the edit.
  };

  // An id's entry in `listed_`, which is added if need be.
  Listed& Entry(int32_t id, int32_t place, Row& row) {
    if (const uint32_t entry = entries_[id]; entry < listed_.size() && listed_[entry].id == id) {
      return listed_[entry];
    }
    entries_[id] = listed_.size();
    return listed_.emplace_back(Listed{id, place, 0, row.At(id)});
  }

  // Takes an id out of `listed_`, if it is there. The last entry takes its place.
  void Unlist(int32_t id, Row& row) {
    Listed& listed = Entry(id, 0, row);
    listed = listed_.back();
    entries_[listed.id] = entries_[id];
    listed_.pop_back();
  }

  // Fills `listed_` with the distinct ids of a row's list, or with those that extend a repeat.
  void List(const Edit& edit, int64_t r, Row& row) {
    listed_.clear();
    if (entries_.size() < static_cast<size_t>(row.size())) entries_.resize(row.size());
    if (edit.HasRepeats()) {
      repeats_.ForEach(edit, r, [&](int32_t id, int32_t length) {
        if (!row.Has(id)) return;
        Listed& listed = Entry(id, 0, row);
        listed.count = std::max(listed.count, length);
      });
      return ForEachListed(edit.repeats.spared_ids, r, [&](int32_t id) {
        if (row.Has(id)) Unlist(id, row);
      });
    }
    int64_t num_to_skip = NumBeforeWindow(edit, r);
    for (const Segment& segment : edit.segments) {
      const auto [start, end] = segment.Of(r);
      const int64_t skipped = std::min<int64_t>(num_to_skip, end - start);
      num_to_skip -= skipped;
      for (const int32_t* id = start + skipped; id != end; ++id) {
        if (row.Has(*id)) ++Entry(*id, static_cast<int32_t>(id - start), row).count;
      }
    }
  }

  static int64_t NumBeforeWindow(const Edit& edit, int64_t r) {
    if (edit.window == nullptr) return 0;
    int64_t length = 0;
    for (const Segment& segment : edit.segments) {
      const auto [start, end] = segment.Of(r);
      length += end - start;
    }
    return std::max<int64_t>(length - edit.window[r], 0);
  }

  // Gives each listed id the logit `change(listed)`.
  template <typename Change>
  void SetListed(Row& row, Change change) const {
    for (const Listed& listed : listed_) row.Set(listed.id, Flush(change(listed)));
  }

  void Force(Row& row, float logit) {
    for (Listed& listed : listed_) listed.logit = logit;
    row.ForEachBlockFrom(kInfinity, [&](int32_t b) {
      const float* logits = row.Block(b);
      for (int i = 0; i < kBlock; ++i) {
        if (!(logits[i] < kInfinity)) listed_.push_back({b * kBlock + i, 0, 0, logits[i]});
      }
    });
    row.Clear();
    SetListed(row, [](const Listed& x) { return x.logit; });
  }

  void Apply(const Edit& edit, int64_t r, Row& row) {
    List(edit, r, row);
    const auto amount = [&](int32_t i) { return i < edit.amounts.columns ? edit.amounts[r][i] : 0; };
    const auto banned = [](const Listed& /*x*/) { return -kInfinity; };
    const auto unchanged = [](const Listed& x) { return x.logit; };
    switch (edit.operation) {
      case Operation::kBan:
      case Operation::kBanRepeats:
        return SetListed(row, banned);
      case Operation::kBanUnlessLast:
        SetListed(row, banned);
        row.Refresh();
        if (row.Top() == -kInfinity) SetListed(row, unchanged);
        return;
      case Operation::kKeepOnly:
        row.Clear();
        return SetListed(row, unchanged);
      case Operation::kForce:
        return Force(row, amount(0));
      case Operation::kAdd:
        return SetListed(row, [&](const Listed& x) { return x.logit + amount(0); });
      case Operation::kAddEach:
        return SetListed(row, [&](const Listed& x) { return x.logit + amount(x.place); });
      case Operation::kAddPerOccurrence:
        return SetListed(
            row, [&](const Listed& x) { return x.logit + Guard(static_cast<float>(x.count) * amount(0)); });
      case Operation::kScale:
        return SetListed(
            row, [&](const Listed& x) { return FlushedProduct(x.logit, amount(x.logit > 0 ? 0 : 1)); });
      case Operation::kLowerRepeats:
        return SetListed(row, [&](const Listed& x) {
          const int32_t excess = x.count - std::max(edit.repeats.shortest[r], 0);
          return x.logit - RepeatPenalty(amount(0), amount(1), excess);
        });
    }
  }

  RepeatFinder repeats_;
  std::vector<Listed> listed_;
  // Each id's place in `listed_`. It is never cleared: a place counts only if that entry has the id.
  std::vector<uint32_t> entries_;
};

}  // namespace jaxsample::JAXSAMPLE_LEVEL
