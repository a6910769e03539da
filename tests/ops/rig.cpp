#include "ops/rig.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/fail.h"

namespace basalt::parity {
namespace {

constexpr size_t kGuardWords = 260;
constexpr int kFirstPage = 1 << 18;
constexpr int kSkippedAtOnce = 4096;
constexpr int kDraftOffset = 7;  // From a token's row of the inputs to that of a wrong draft for it.

// Makes the row of the token comparable between back ends.
void blank_unspecified(Result& result, int token) {
  if (result.kind != Result::Kind::kBlocks) return;
  const auto row = std::span(result.words).subspan(static_cast<size_t>(token) * result.width, result.width);
  std::ranges::fill(row.subspan(std::min((result.first_position + token + 1) / result.block_size, result.width)), ~0U);
}

}  // namespace

Rig::Rig(Backend& backend, int max_tokens, int num_rows, const Problem& problem, int num_skipped)
    : backend_(backend),
      max_tokens_(num_skipped > 0 ? std::max(max_tokens, kSkippedAtOnce) : max_tokens),
      num_rows_(num_rows),
      num_skipped_(num_skipped),
      position_(backend.allocate(sizeof(int32_t))) {
  operations_ = problem(*this);
  for (Result& result : results_) result.first_position = num_skipped;
  if (num_skipped > 0) skip();
}

void Rig::skip() {
  std::vector<Operation> appends = operations_;
  for (Operation& operation : appends) {
    if (auto* op = std::get_if<Attend>(&operation)) op->out = nullptr;
    if (auto* op = std::get_if<SelectBlocks>(&operation)) op->selection.blocks = nullptr;
  }
  for (int32_t position = 0; position < num_skipped_; position += kSkippedAtOnce) {
    const Step step = {std::min(kSkippedAtOnce, num_skipped_ - position), Phase::kPrompt,
                       reinterpret_cast<const int32_t*>(position_.get())};
    backend_.write(position_.get(), std::as_bytes(std::span(&position, 1)));
    for (Operand& operand : operands_) {
      if (position == 0 || operand.role == Role::kInput) stage(operand, position, step.num_tokens);
    }
    backend_.compile(step, appends)->run();
  }
  for (Operand& operand : operands_) {
    if (operand.role == Role::kState) operand.initial = collect(operand, "a state");
  }
}

int Rig::draw(int bound) { return static_cast<int>(mix_bits(++num_draws_) % bound); }

std::vector<float> Rig::random(size_t count, float deviation, float mean) {
  const float step = deviation * std::sqrt(3.0F) * 0x1p-31F;
  std::vector<float> values(count);
  for (float& value : values) value = mean + step * static_cast<float>(static_cast<int32_t>(mix_bits(++num_draws_)));
  return values;
}

const Matrix* Rig::matrix(Type type, int columns, int rows, int count, float gain, Backend::Use use) {
  TensorView view = {type, columns, rows, count};
  auto& blocks = blocks_.emplace_back(view.size_bytes());
  fill_random_blocks(type, ++num_draws_, gain / std::sqrt(static_cast<float>(columns)), blocks);
  view.data = blocks.data();
  return &matrices_.emplace_back(backend_.load(view, use));
}

const Matrix* Rig::identities(int width, int count) {
  std::vector<float> values(static_cast<size_t>(count) * width * width);
  for (size_t row = 0; row < values.size() / width; ++row) values[row * width + row % width] = 1;
  const auto bytes = std::as_bytes(std::span(values));
  const TensorView view = {Type::kF32, width, width, count, blocks_.emplace_back(bytes.begin(), bytes.end()).data()};
  return &matrices_.emplace_back(backend_.load(view, Backend::Use::kProduct));
}

Pages Rig::pages(int num_positions) {
  const int count = ceil_div(num_skipped_ + num_positions, kPageSize);
  std::vector<int32_t> table(count + 1);
  std::iota(table.begin(), table.end(), kFirstPage);
  for (int i = count; i > 0; --i) std::swap(table[i], table[draw(i)]);
  table.pop_back();
  return {static_cast<int32_t*>(add(Role::kConstant, words_of(table))), count};
}

std::byte* Rig::cache(const Pages& pages, Type type, size_t numbers_per_page) {
  const size_t page_bytes = backend_.cache_bytes(type, numbers_per_page);
  return state<std::byte>((pages.count + 1) * page_bytes / 4, kPoison) - kFirstPage * page_bytes;
}

std::vector<uint32_t> Rig::to_words(std::span<const std::byte> bytes) {
  std::vector<uint32_t> words(bytes.size() / 4);
  std::ranges::copy(bytes, std::as_writable_bytes(std::span(words)).begin());
  return words;
}

void* Rig::add(Role role, std::vector<uint32_t> initial, size_t width) {
  const size_t num_words = width == 0 ? initial.size() : width * max_tokens_;
  operands_.push_back({role, std::move(initial), width, backend_.allocate((num_words + 2 * kGuardWords) * 4), {}});
  return operands_.back().memory.get() + kGuardWords * 4;
}

void Rig::stage(Operand& operand, int first_token, int num_tokens, int num_drafts) {
  const size_t width = operand.width;
  operand.image.assign((width == 0 ? operand.initial.size() : width * (num_tokens + num_drafts)) + 2 * kGuardWords,
                       kPoison);
  uint32_t* body = &operand.image[kGuardWords];
  if (width == 0) {
    std::ranges::copy(operand.initial, body);
  } else if (!operand.initial.empty()) {
    for (int t = 0; t < num_tokens + num_drafts; ++t) {
      const int row = first_token + t + (t < num_tokens || operand.holds_indices ? 0 : kDraftOffset);
      std::copy_n(&operand.initial[row % num_rows_ * width], width, body + t * width);
    }
  }
  backend_.write(operand.memory.get(), std::as_bytes(std::span(operand.image)));
}

std::vector<uint32_t> Rig::collect(const Operand& operand, const std::string& name) {
  std::vector<uint32_t> words(operand.image.size());
  backend_.read(operand.memory.get(), std::as_writable_bytes(std::span(words)));
  const auto size = static_cast<int64_t>(words.size() - 2 * kGuardWords);
  const auto expect_unchanged = [&](int64_t first, int64_t count) {
    const auto before = std::span(operand.image).subspan(kGuardWords + first, count);
    const uint32_t* after = &words[kGuardWords + first];
    if (std::memcmp(before.data(), after, before.size_bytes()) == 0) return;
    fail("stray write to {} at {} of {}", name,
         first + (std::mismatch(before.begin(), before.end(), after).second - after), size);
  };
  constexpr auto kGuard = static_cast<int64_t>(kGuardWords);
  expect_unchanged(-kGuard, kGuard);
  expect_unchanged(size, kGuard);
  if (operand.role == Role::kConstant || operand.role == Role::kInput) expect_unchanged(0, size);
  return {words.begin() + kGuard, words.end() - kGuard};
}

void Rig::execute(Step step, Oracle oracle) {
  step.position = reinterpret_cast<const int32_t*>(position_.get());
  if (oracle != nullptr) {
    for (const Operation& operation : operations_) oracle(step, operation);
    return;
  }
  auto& program = programs_[{step.phase, step.num_tokens}];
  if (!program) program = backend_.compile(step, operations_);
  program->run();
}

Results Rig::run(const Schedule& schedule, Oracle oracle, int most_drafts) {
  Results results = results_;
  for (Operand& operand : operands_) {
    if (operand.width == 0) stage(operand, 0, 0);
  }
  int32_t position = num_skipped_;
  int end = position;
  for (const Step& step : schedule) end += step.num_tokens;
  for (const Step& step : schedule) {
    const int room = std::min(kMaxTentative, end - position) - step.num_tokens;
    const int num_drafts = is_tentative(step) ? std::clamp(room, 0, most_drafts) : 0;
    backend_.write(position_.get(), std::as_bytes(std::span(&position, 1)));
    for (Operand& operand : operands_) {
      if (operand.width != 0) stage(operand, position, step.num_tokens, num_drafts);
    }
    execute({step.num_tokens + num_drafts, step.phase}, oracle);
    auto result = results.begin();
    for (const Operand& operand : operands_) {
      if (operand.role == Role::kInput) collect(operand, "an input");
      if (operand.role != Role::kOutput) continue;
      const auto words = collect(operand, result->name);
      result->words.insert(result->words.end(), words.begin(), words.end() - ptrdiff_t{num_drafts} * result->width);
      for (int t = 0; t < step.num_tokens; ++t) blank_unspecified(*result, position - num_skipped_ + t);
      ++result;
    }
    position += step.num_tokens;
  }
  for (const Operand& operand : operands_) {
    if (operand.width == 0) collect(operand, operand.role == Role::kState ? "a state" : "a constant");
  }
  return results;
}

std::vector<int32_t> Rig::read(const int32_t* memory, size_t count) const {
  std::vector<int32_t> values(count);
  backend_.read(memory, std::as_writable_bytes(std::span(values)));
  return values;
}

}  // namespace basalt::parity
