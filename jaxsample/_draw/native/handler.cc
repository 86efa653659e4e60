// The XLA FFI handler. It unpacks the call that __init__.py makes, and shares the rows among XLA's threads.
#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "call.h"
#include "xla/ffi/api/ffi.h"

namespace jaxsample {
namespace {

namespace ffi = xla::ffi;

struct Level {
  const char* name;
  void (*draw_row)(const Call&, int64_t);
};

// The instruction sets that this processor has, best first.
const std::vector<Level>& Levels() {
  static const std::vector<Level> levels = [] {
    std::vector<Level> found;
#ifdef __x86_64__
    // Every processor with these three also has F16C, for which older compilers have no test.
    const bool has_avx2 =
        __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi");
    if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      found.push_back({"avx512", DrawRowAvx512});
    }
    if (has_avx2) found.push_back({"avx2", DrawRowAvx2});
#endif
    found.push_back({"baseline", DrawRowBaseline});
    return found;
  }();
  return levels;
}

const Level& LevelNamed(std::string_view name) {
  for (const Level& level : Levels()) {
    if (name.empty() || name == level.name) return level;
  }
  throw std::invalid_argument("this processor lacks the instruction set " + std::string(name));
}

// Reads a call's values in the order in which __init__.py lists them. `layout` holds the static integers and,
// for each array, whether it is there. Every shape is checked, so no later index can leave its array.
class Reader {
 public:
  Reader(ffi::Span<const int32_t> layout, ffi::RemainingArgs inputs, ffi::RemainingRets outputs)
      : layout_(layout), inputs_(inputs), outputs_(outputs) {}

  void Require(bool condition) const {
    if (condition) return;
    throw std::invalid_argument("item " + std::to_string(next_item_ - 1) +
                                " of the call has the wrong type or shape");
  }

  int32_t Integer() {
    Require(next_item_ < layout_.size());
    return layout_[next_item_++];
  }

  // The logits come first, and give the number of rows.
  void ReadValues(Call& call) {
    const std::optional<ffi::AnyBuffer> buffer = Next(/*is_input=*/true);
    if (!buffer || buffer->dimensions().size() != 2) return Require(false);
    const ffi::DataType type = buffer->element_type();
    Require(type == ffi::F32 || type == ffi::BF16 || type == ffi::F16);
    call.logits.dtype = type == ffi::BF16 ? Dtype::kBfloat16 : Dtype::kFloat32;
    if (type == ffi::F16) call.logits.dtype = Dtype::kFloat16;
    call.logits.values = buffer->untyped_data();
    call.rows = rows_ = buffer->dimensions()[0];
    call.logits.width = buffer->dimensions()[1];
  }

  // A matrix with any number of rows. An array of `const` is an input, and any other an output.
  template <typename T>
  void ReadTable(Matrix<T>& matrix) {
    const std::optional<ffi::AnyBuffer> buffer = Next(std::is_const_v<T>);
    if (!buffer) return;
    const auto shape = buffer->dimensions();
    Require(buffer->element_type() == TypeOf(matrix.data) && (shape.size() == 1 || shape.size() == 2));
    matrix = {static_cast<T*>(buffer->untyped_data()), shape[0], shape.size() == 2 ? shape[1] : 1};
  }

  template <typename T>
  void Read(Matrix<T>& matrix, int64_t min_columns = 0) {
    ReadTable(matrix);
    Require(!matrix || (matrix.rows == rows_ && matrix.columns >= min_columns));
  }

  // Arrays of one value a row.
  template <typename... T>
  void ReadEach(T*&... arrays) {
    const auto read = [&](auto*& array) {
      Matrix<std::remove_reference_t<decltype(*array)>> matrix;
      Read(matrix, 1);
      array = matrix.data;
    };
    (read(arrays), ...);
  }

  bool IsAtEnd() const { return next_item_ == layout_.size(); }

 private:
  static ffi::DataType TypeOf(const bool* /*array*/) { return ffi::PRED; }
  static ffi::DataType TypeOf(const int32_t* /*array*/) { return ffi::S32; }
  static ffi::DataType TypeOf(const uint32_t* /*array*/) { return ffi::U32; }
  static ffi::DataType TypeOf(const float* /*array*/) { return ffi::F32; }

  std::optional<ffi::AnyBuffer> Next(bool is_input) {
    if (Integer() == 0) return std::nullopt;
    if (is_input) {
      auto buffer = inputs_.get<ffi::AnyBuffer>(next_input_++);
      Require(buffer.has_value());
      return *buffer;
    }
    auto buffer = outputs_.get<ffi::AnyBuffer>(next_output_++);
    Require(buffer.has_value());
    return **buffer;
  }

  ffi::Span<const int32_t> layout_;
  ffi::RemainingArgs inputs_;
  ffi::RemainingRets outputs_;
  size_t next_item_ = 0;
  size_t next_input_ = 0;
  size_t next_output_ = 0;
  int64_t rows_ = 0;
};

void ReadLogits(Reader& reader, Call& call) {
  reader.ReadValues(call);
  Logits& logits = call.logits;
  logits.vocab_size = reader.Integer();
  reader.Require(logits.vocab_size > 0 && logits.vocab_size <= std::min<int64_t>(logits.width, 1 << 23));
  reader.Read(logits.mask, (logits.vocab_size + 31) / 32);
  logits.edits.resize(reader.Integer());
  for (Edit& edit : logits.edits) {
    edit.operation = static_cast<Operation>(reader.Integer());
    reader.ReadEach(edit.used);
    reader.Read(edit.amounts);
    edit.segments.resize(reader.Integer());
    for (Segment& segment : edit.segments) {
      reader.ReadTable(segment.table);
      reader.ReadEach(segment.index, segment.length);
    }
    if (edit.HasRepeats()) {
      Repeats& repeats = edit.repeats;
      reader.ReadEach(repeats.window, repeats.shortest);
      reader.Read(repeats.breaker_mask);
      reader.Read(repeats.breaker_ids);
      reader.Read(repeats.breaker_remaining);
      reader.Require(repeats.breaker_ids.columns == repeats.breaker_remaining.columns);
    }
  }
}

Call ReadCall(Reader reader) {
  Call call;
  ReadLogits(reader, call);
  reader.ReadEach(call.status_before, call.forced, call.wants_surprise);
  Filters& filters = call.filters;
  reader.ReadEach(filters.is_random, filters.temperature, filters.scale);
  reader.ReadEach(filters.max_depth, filters.top_k, filters.top_p);
  Methods& methods = filters.methods;
  reader.ReadEach(methods.top_n_sigma, methods.dynatemp_range, methods.dynatemp_exponent, methods.typical_p);
  reader.ReadEach(methods.epsilon_cutoff, methods.eta_cutoff, methods.xtc_threshold, methods.mirostat_mu);
  Randomness& randomness = call.randomness;
  reader.Read(randomness.key, 2);
  reader.Read(randomness.vllm_words, 3);
  reader.Read(randomness.watermark_words, 6);
  reader.ReadEach(randomness.uniform, randomness.is_marked);

  reader.ReadEach(call.tokens, call.status);
  if (Ranking& ranking = call.ranking; reader.Integer() != 0) {
    ranking.processed = reader.Integer() != 0;
    ranking.normalize = reader.Integer() != 0;
    reader.ReadEach(ranking.count);
    reader.Read(ranking.listed);
    reader.Read(ranking.ids, 1 + ranking.listed.columns);
    reader.Read(ranking.logits, ranking.ids.columns);
    reader.Read(ranking.ranks, ranking.ids.columns);
    reader.ReadEach(ranking.top, ranking.log_total);
  }
  if (Stats& stats = call.stats; reader.Integer() != 0) {
    reader.ReadEach(stats.logprob, stats.entropy, stats.num_kept);
    reader.Read(stats.kept_ids);
  }
  reader.Read(call.kept, call.logits.vocab_size);
  reader.ReadEach(call.temperature, call.surprise);
  reader.Require(reader.IsAtEnd());
  return call;
}

ffi::Error ErrorOf(const std::exception& exception) {
  return ffi::Error::Internal(std::string("jaxsample's native kernel failed: ") + exception.what());
}

// Threads take rows one at a time. The call ends with its last row, and does not wait for a late thread.
class Job {
 public:
  Job(Call call, const Level& level) : call_(std::move(call)), level_(level), rows_left_(call_.rows) {}

  ffi::Future Finished() const { return ffi::Future(rows_left_); }

  void Work() {
    for (int64_t r = next_row_++; r < call_.rows; r = next_row_++) {
      try {
        level_.draw_row(call_, r);
        rows_left_.CountDown();
      } catch (const std::exception& exception) {
        rows_left_.CountDown(ErrorOf(exception));
      }
    }
  }

 private:
  Call call_;
  Level level_;
  ffi::CountDownPromise rows_left_;
  std::atomic<int64_t> next_row_ = 0;
};

ffi::Future Draw(ffi::ThreadPool pool, ffi::Span<const int32_t> layout, std::string_view instruction_set,
                 ffi::RemainingArgs inputs, ffi::RemainingRets outputs) {
  constexpr int64_t kLogitsPerThread = 1 << 18;  // Fewer are done before another thread has woken up.
  ffi::Promise nothing_to_do;
  try {
    if (Call call = ReadCall({layout, inputs, outputs}); call.rows > 0) {
      const int64_t threads =
          std::min({call.rows, call.rows * call.logits.vocab_size / kLogitsPerThread, pool.num_threads()});
      const auto job = std::make_shared<Job>(std::move(call), LevelNamed(instruction_set));
      ffi::Future finished = job->Finished();
      for (int64_t i = 1; i < threads; ++i) pool.Schedule([job] { job->Work(); });
      job->Work();
      return finished;
    }
    nothing_to_do.SetAvailable();
  } catch (const std::exception& exception) {
    nothing_to_do.SetError(ErrorOf(exception));
  }
  return ffi::Future(nothing_to_do);
}

}  // namespace
}  // namespace jaxsample

#pragma GCC visibility push(default)

// The name of each instruction set that this processor has, best first, and then null.
extern "C" const char* JaxsampleInstructionSet(int index) {
  const auto& levels = jaxsample::Levels();
  return static_cast<size_t>(index) < levels.size() ? levels[index].name : nullptr;
}

extern "C" XLA_FFI_Error* JaxsampleDraw(XLA_FFI_CallFrame* frame);

#pragma GCC visibility pop

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxsampleDraw, jaxsample::Draw,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Attr<xla::ffi::Span<const int32_t>>("layout")
                                  .Attr<std::string_view>("instruction_set")
                                  .RemainingArgs()
                                  .RemainingRets());
