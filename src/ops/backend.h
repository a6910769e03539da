#pragma once

#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "ops/attention.h"
#include "ops/delta_rule.h"
#include "ops/draft.h"
#include "ops/feed_forward.h"
#include "ops/linear.h"
#include "ops/sample.h"
#include "ops/streams.h"

namespace basalt {

using Operation = std::variant<Embed, Project, Route, FeedForward, MixStreams, AddNgrams, DeltaRule, SelectBlocks,
                               Attend, DraftInput, Sample>;

// Operations that a back end has made ready to run in order, any number of times. It does not outlive its back end,
// but may be destroyed before its work is done.
class Program {
 public:
  virtual ~Program() = default;

  // May return before the work is done. Allocates nothing.
  virtual void run() = 0;

  // For people: what the back end chose for its first operation, if there was anything to choose.
  virtual std::string plan() const { return {}; }
};

// A choice that changes how fast a back end runs, and never a bit of its results. It affects later programs.
struct Knob {
  std::string_view name;
  Phase phase;
  std::vector<int> choices;
  int* value;
};

// One device: its memory, its layout of weights, and its version of every operation. Programs and copies take effect
// in the order of the calls. One thread at a time uses a back end. Failures, too little memory included, throw Error.
class Backend {
 public:
  enum class Use : uint8_t {
    kProduct,       // Any operation.
    kMapped,        // Experts, which the back end reads from their source if it can, to save memory.
    kRoomyProduct,  // Any operation, and the back end may spend memory on speed.
    kLookup,        // Embed alone.
  };

  static constexpr int kRowGranule = 256;
  static constexpr int32_t kNoMail = INT32_MIN;

  virtual ~Backend() = default;

  // For people: "NVIDIA H100 80GB HBM3", "CPU, AVX2, 8 threads".
  virtual std::string description() const = 0;

  virtual std::vector<Knob> knobs() { return {}; }

  // For planning memory: what can still be allocated, what `load` will take, and the size of numbers in a cache.
  virtual size_t available_bytes() const = 0;
  virtual size_t matrix_bytes(const TensorView& tensor, Use use) const = 0;
  virtual size_t cache_bytes(Type type, size_t count) const { return row_bytes(type, static_cast<int64_t>(count)); }

  // Repacks without loss. Once it returns, only Embed may read the source again, and only the rows that it needs.
  virtual Matrix load(const TensorView& tensor, Use use) = 0;
  // Some rows of a matrix for products, from a multiple of kRowGranule on. They share its memory.
  Matrix rows_of(const Matrix& matrix, int first, int count) const;

  // Zeroed, and aligned to 64 bytes. Host memory becomes resident as it is touched.
  virtual Buffer allocate(size_t size_bytes) = 0;
  virtual void zero(void* memory, size_t size_bytes) = 0;
  // `from` may be reused once this returns.
  virtual void write(void* memory, std::span<const std::byte> from) = 0;
  // The two do not overlap.
  virtual void copy(void* memory, const void* from, size_t size_bytes) = 0;
  // Both wait for all earlier work.
  virtual void read(const void* memory, std::span<std::byte> to) = 0;
  virtual void wait() = 0;

  // Host memory that Sample can write. The host sets a word to kNoMail before it runs the program that fills it.
  virtual Buffer allocate_mailbox(size_t size_bytes) = 0;
  // Returns the word as soon as it is filled, and waits for no other work.
  virtual int32_t await_mail(const int32_t* word) = 0;

  // Reserves the scratch memory that the operations need, which the back end's programs share. Compile a decode step
  // once and keep it; compiling a prompt step is cheap. The operations keep to the limits that their contracts state,
  // and no two of them share a state or a cache.
  virtual std::unique_ptr<Program> compile(const Step& step, std::vector<Operation> operations) = 0;
};

}  // namespace basalt
