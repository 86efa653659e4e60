// The arrays of one call. seam.py describes each of them. An absent array is a null pointer.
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

// An array of two axes.
template <typename T>
struct Matrix {
  T* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;

  explicit operator bool() const { return data != nullptr; }
  T* operator[](int64_t row) const { return data + row * columns; }
};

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
};

struct Edit {
  Operation operation = Operation::kBan;
  const bool* used = nullptr;
  Matrix<const float> amounts;
  std::vector<Segment> segments;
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

struct Methods {
  const float* top_n_sigma = nullptr;
  const float* dynatemp_range = nullptr;
  const float* dynatemp_exponent = nullptr;
  const int32_t* typical_p = nullptr;
  const float* epsilon_cutoff = nullptr;
  const float* eta_cutoff = nullptr;
  const float* xtc_threshold = nullptr;
  const float* mirostat_mu = nullptr;
};

struct Filters {
  const bool* is_random = nullptr;
  const float* temperature = nullptr;
  const float* scale = nullptr;
  const float* max_depth = nullptr;
  const int32_t* top_k = nullptr;
  const int32_t* top_p = nullptr;
  Methods methods;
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
