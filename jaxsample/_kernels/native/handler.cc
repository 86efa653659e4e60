// The XLA FFI handler. It reads the call that __init__.py makes, and shares the rows among XLA's threads.
#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "read_call.h"
#include "xla/ffi/api/ffi.h"

namespace jaxsample {
namespace {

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

ffi::Future Draw(ffi::ThreadPool pool, std::string_view names, ffi::Span<const int32_t> numbers,
                 std::string_view instruction_set, uint64_t source_digest, ffi::RemainingArgs inputs,
                 ffi::RemainingRets outputs) {
  constexpr int64_t kLogitsPerThread = 1 << 18;  // Fewer are done before another thread has woken up.
  ffi::Promise nothing_to_do;
  try {
    if (source_digest != JAXSAMPLE_SOURCE_DIGEST) {
      throw std::invalid_argument(
          "this program was compiled with another version of jaxsample. Compile it again.");
    }
    const std::vector<Line> outline = ReadOutline(names, numbers);
    const Node root(outline.data());
    if (Call call = ReadCall(root["inputs"], root["outputs"], {inputs, outputs}); call.rows > 0) {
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

// What the library was built from. build_flags.py defines both macros.
extern "C" uint64_t JaxsampleSourceDigest() { return JAXSAMPLE_SOURCE_DIGEST; }
extern "C" uint64_t JaxsampleJaxlibRelease() { return JAXSAMPLE_JAXLIB_RELEASE; }

extern "C" XLA_FFI_Error* JaxsampleDraw(XLA_FFI_CallFrame* frame);

#pragma GCC visibility pop

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxsampleDraw, jaxsample::Draw,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Attr<std::string_view>("names")
                                  .Attr<xla::ffi::Span<const int32_t>>("numbers")
                                  .Attr<std::string_view>("instruction_set")
                                  .Attr<uint64_t>("source_digest")
                                  .RemainingArgs()
                                  .RemainingRets());
