// The arrays of one call. interface.py describes each of them. An absent array is a null pointer.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

namespace jaxsample {

enum class Status : uint8_t { kOk = 0, kInvalidLogits = 2, kAllMasked = 3 };

enum class Dtype : uint8_t { kFloat32, kBfloat16, kFloat16 };

// `Operation` in edits.py.
enum class Operation : uint8_t {
  kBan,
  kBanUnlessLast,
  kKeepOnly,
  kForce,
  kAdd,
  kAddEach,
  kAddPerOccurrence,
  kScale,
  kBanRepeats,
  kLowerRepeats,
};

// `Form` in cuts.py.
enum class Form : uint8_t {
  kRescale,
  kKeepDepth,
  kKeepCount,
  kKeepMass,
  kKeepTypical,
  kKeepSigmas,
  kDropHead
};

// An array of two axes.
template <typename T>
struct Matrix {
  T* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;

  explicit operator bool() const { return data != nullptr; }
  T* operator[](int64_t row) const { return data + row * columns; }
};

// Calls `visit(id)` for each id in row `r` of some lists, which may be absent. It skips their padding.
template <typename Visit>
void ForEachListed(const Matrix<const int32_t>& lists, int64_t r, Visit visit) {
  for (int64_t i = 0; i < lists.columns; ++i) {
    if (lists[r][i] >= 0) visit(lists[r][i]);
  }
}

struct Segment {
  Matrix<const int32_t> table;
  const int32_t* index = nullptr;
  const int32_t* length = nullptr;

  // A row's ids, as their start and their end.
  std::pair<const int32_t*, const int32_t*> Of(int64_t r) const {
    if (table.rows == 0) return {};
    const int32_t* ids = table[std::clamp<int64_t>(index[r], 0, table.rows - 1)];
    return {ids, ids + std::clamp<int64_t>(length[r], 0, table.columns)};
  }
};

struct Repeats {
  const int32_t* window = nullptr;
  const int32_t* shortest = nullptr;
  Matrix<const uint32_t> breaker_mask;
  Matrix<const int32_t> breaker_ids;
  Matrix<const int32_t> breaker_remaining;
  Matrix<const int32_t> spared_ids;
};

struct Edit {
  Operation operation = Operation::kBan;
  const bool* used = nullptr;
  Matrix<const float> amounts;
  std::vector<Segment> segments;
  const int32_t* window = nullptr;
  Repeats repeats;

  bool HasRepeats() const {
    return operation == Operation::kBanRepeats || operation == Operation::kLowerRepeats;
  }
};

struct Logits {
  const void* values = nullptr;
  Dtype dtype = Dtype::kFloat32;
  int64_t width = 0;
  int32_t vocab_size = 0;
  Matrix<const int32_t> mask;
  std::vector<Edit> edits;
};

// The fields of all the classes in cuts.py. A cut has those of its form.
struct Cut {
  Form form = Form::kRescale;
  const bool* used = nullptr;
  const float* spread = nullptr;
  const float* exponent = nullptr;
  const float* depth = nullptr;
  const float* probability = nullptr;
  const float* past_mean = nullptr;
  int32_t total_power = 0;
  const int32_t* count = nullptr;
  const int32_t* numerator = nullptr;
  const float* sigmas = nullptr;
  Matrix<const int32_t> spared_ids;
};

struct Filters {
  const bool* is_random = nullptr;
  const float* temperature = nullptr;
  const float* scale = nullptr;
  std::vector<Cut> cuts;
  Matrix<const int32_t> order;
};

struct Randomness {
  Matrix<const uint32_t> key;
  Matrix<const uint32_t> vllm_words;
  const float* uniform = nullptr;
  Matrix<const uint32_t> watermark_words;
  const bool* is_marked = nullptr;
};

// A `RankingQuery`, and the `Ranking` that answers it.
struct Ranking {
  const int32_t* count = nullptr;
  Matrix<const int32_t> listed;
  bool processed = false;
  bool normalize = false;

  Matrix<int32_t> ids;
  Matrix<float> logits;
  Matrix<int32_t> ranks;
  float* top = nullptr;
  float* log_total = nullptr;
};

struct Stats {
  float* logprob = nullptr;
  float* entropy = nullptr;
  int32_t* num_kept = nullptr;
  Matrix<int32_t> kept_ids;
  float* kept_logmass = nullptr;
};

struct Call {
  int64_t rows = 0;
  Logits logits;
  const int32_t* status_before = nullptr;
  Filters filters;
  Randomness randomness;
  const int32_t* forced = nullptr;
  const bool* wants_surprise = nullptr;

  int32_t* tokens = nullptr;
  int32_t* status = nullptr;
  Ranking ranking;
  Stats stats;
  Matrix<bool> kept;
  float* temperature = nullptr;
  float* surprise = nullptr;
};

// Each of these writes all the outputs of one row. They are draw_row.h, built for three instruction sets.
void DrawRowAvx512(const Call& call, int64_t r);
void DrawRowAvx2(const Call& call, int64_t r);
void DrawRowBaseline(const Call& call, int64_t r);

}  // namespace jaxsample
