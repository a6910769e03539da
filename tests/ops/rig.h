#pragma once

// Runs operations on one back end with seeded operands, and watches its memory.
//
// Every operand lies between guards, at an address that is a multiple of 16 and no more. Guards, outputs and caches
// start as poison, so that a stray write, a missing write and the use of a stray read all show.

#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "ops/backend.h"

namespace basalt::parity {

// NaN as a float, and as two numbers of 16 bits.
inline constexpr uint32_t kPoison = 0x7FE57FE5;

// Consecutive steps of a sequence, from its start. Their `position` is left out.
using Schedule = std::vector<Step>;

inline Step decoding(int num_tokens) { return {num_tokens, Phase::kDecode}; }
inline Step prompt(int num_tokens) { return {num_tokens, Phase::kPrompt}; }

// One output of a run, [token][width].
struct Result {
  enum class Kind : uint8_t {
    kNumbers,  // `tolerance` bounds the relative root mean square error, and five times it that of any one value.
    kIndices,  // Exact.
    kBlocks,   // A Selection. `tolerance` is the share of tokens that may swap a block, for nearly equal scores.
  };

  std::string name;
  int width = 0;
  double tolerance = 0;
  Kind kind = Kind::kNumbers;
  int block_size = 0;                   // Of kBlocks, whose unspecified entries read as -1.
  double rounded_prompt_tolerance = 0;  // Replaces a smaller `tolerance` after a prompt on a Device that rounds them.
  int first_position = 0;
  std::vector<uint32_t> words = {};

  int num_tokens() const { return static_cast<int>(words.size() / width); }
};

using Results = std::vector<Result>;

class Rig {
 public:
  // Builds the operations of a case. Two rigs give it the same random numbers.
  using Problem = std::function<std::vector<Operation>(Rig&)>;
  // Stands in for a back end whose memory is the host's.
  using Oracle = void (*)(const Step&, const Operation&);

  // Inputs have `num_rows` rows; token t reads row t mod num_rows. The first `num_skipped` tokens are only appended to
  // the caches, once, and schedules start after them.
  Rig(Backend& backend, int max_tokens, int num_rows, const Problem& problem, int num_skipped = 0);

  // Starts from fresh state. Throws Error if a guard or an input changes.
  Results run(const Schedule& schedule, Oracle oracle = nullptr) { return run(schedule, oracle, 0); }
  // Each window is followed by up to this many other tokens, as far as it stays tentative, and they are rejected.
  Results run_with_drafts(const Schedule& schedule, int num_drafts) { return run(schedule, nullptr, num_drafts); }

  // The contents of a `state` after a run.
  std::vector<int32_t> read(const int32_t* memory, size_t count) const;

  int num_rows() const { return num_rows_; }
  int num_skipped() const { return num_skipped_; }
  int draw(int bound);
  // Uniform, with this deviation and mean.
  std::vector<float> random(size_t count, float deviation = 1, float mean = 0);
  std::vector<float> random_rows(int width, float deviation = 1) {
    return random(static_cast<size_t>(num_rows_) * width, deviation);
  }

  // Random blocks that multiply an input's root mean square by `gain`.
  const Matrix* matrix(Type type, int columns, int rows, int count = 1, float gain = 1,
                       Backend::Use use = Backend::Use::kProduct);
  // A stack of F32 identity matrices.
  const Matrix* identities(int width, int count);
  Norm norm(int width, float gain = 1) { return {constant(random(width, gain / 4, gain)), 1e-6F}; }

  template <class T>
  const T* constant(const std::vector<T>& values) {
    return static_cast<T*>(add(Role::kConstant, words_of(values)));
  }
  // [row][value], of which each step gets its tokens'.
  template <class T>
  T* input(const std::vector<T>& rows) {
    void* memory = add(Role::kInput, words_of(rows), rows.size() / num_rows_);
    operands_.back().holds_indices = std::is_integral_v<T>;
    return static_cast<T*>(memory);
  }
  // Poison before each step, or else the tokens' `rows`.
  template <class T = float>
  T* output(const Result& result, const std::vector<float>& rows = {}) {
    results_.push_back(result);
    return static_cast<T*>(add(Role::kOutput, words_of(rows), result.width));
  }
  // Memory that lasts from step to step.
  template <class T = float>
  T* state(size_t count, uint32_t initial = 0) {
    return static_cast<T*>(add(Role::kState, std::vector<uint32_t>(count, initial)));
  }
  // A table for the skipped positions and so many more. It is shuffled, and leaves out one of the pages of a `cache`,
  // which are numbered as if they came late in a pool of many gigabytes.
  Pages pages(int num_positions);
  std::byte* cache(const Pages& pages, Type type, size_t numbers_per_page);

 private:
  enum class Role : uint8_t { kConstant, kState, kInput, kOutput };

  struct Operand {
    Role role;
    std::vector<uint32_t> initial;
    size_t width;  // 0 unless it has a row for each token.
    Buffer memory;
    std::vector<uint32_t> image;  // What was last written to `memory`, guards included.
    bool holds_indices = false;   // They are valid only at their own position, so a draft gets them unchanged.
  };

  template <class T>
  static std::vector<uint32_t> words_of(const std::vector<T>& values) {
    static_assert(sizeof(T) % 4 == 0);
    return to_words(std::as_bytes(std::span(values)));
  }
  static std::vector<uint32_t> to_words(std::span<const std::byte> bytes);

  void* add(Role role, std::vector<uint32_t> initial, size_t width = 0);
  Results run(const Schedule& schedule, Oracle oracle, int most_drafts);
  void stage(Operand& operand, int first_token, int num_tokens, int num_drafts = 0);
  std::vector<uint32_t> collect(const Operand& operand, const std::string& name);
  void skip();
  void execute(Step step, Oracle oracle);

  Backend& backend_;
  int max_tokens_;
  int num_rows_;
  int num_skipped_;
  uint64_t num_draws_ = 0;
  std::deque<std::vector<std::byte>> blocks_;
  std::deque<Matrix> matrices_;
  std::vector<Operand> operands_;
  Results results_;  // Empty, one for each output.
  Buffer position_;
  std::vector<Operation> operations_;
  std::map<std::pair<Phase, int>, std::unique_ptr<Program>> programs_;
};

}  // namespace basalt::parity
