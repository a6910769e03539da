#include "bench/random_operands.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/fail.h"
#include "bench/report.h"
#include "console.h"

namespace basalt::app {
namespace {

constexpr size_t kPoolWeights = size_t{8191} * 256;  // A prime number of blocks, so that neighbouring rows differ.
constexpr float kWeightRms = 0.02F;
constexpr size_t kKeptRoutes = 3;  // How many of its experts a token of a window shares with the token before.

template <class T>
T* as(const Buffer& buffer) {
  return reinterpret_cast<T*>(buffer.get());
}

size_t matrix_bytes(Type type, int columns, int rows) { return TensorView{type, columns, rows}.size_bytes(); }

// Of a matrix, or of one expert.
size_t unit_bytes(const Kernel::Weights& weights) {
  const size_t bytes = matrix_bytes(weights.type, weights.columns, weights.rows);
  return weights.num_experts == 0 ? bytes : 2 * bytes + matrix_bytes(weights.down_type, weights.rows, weights.columns);
}

// Deals experts from a shuffled deck, so that none returns, from a cache, before the others have had their turn.
class Router {
 public:
  explicit Router(int num_experts) : deck_(num_experts) { std::iota(deck_.begin(), deck_.end(), 0); }

  void add_token(const Kernel& kernel, bool is_first, std::vector<int32_t>& routes) {
    const size_t start = routes.size();
    const size_t per_token = kernel.routes_per_token;
    const bool in_window = kernel.phase == Phase::kDecode;
    const size_t num_kept = in_window && !is_first ? std::min(kKeptRoutes, per_token) : 0;
    while (routes.size() < start + per_token) {
      const int32_t expert = routes.size() < start + num_kept ? routes[start - per_token + draw(per_token)]
                             : in_window                      ? deal()
                                                              : draw_for_prompt(kernel, routes.size());
      if (std::ranges::count(std::span(routes).subspan(start), expert) == 0) routes.push_back(expert);
    }
  }

 private:
  size_t draw(size_t bound) { return mix_bits(++num_draws_) % bound; }

  int32_t draw_for_prompt(const Kernel& kernel, size_t route) {
    if (!kernel.skewed) return static_cast<int32_t>(draw(deck_.size()));
    return static_cast<int32_t>(route % 2 == 0 ? draw(Kernel::kBusyExperts)
                                               : Kernel::kBusyExperts + draw(deck_.size() / 4));
  }

  int32_t deal() {
    if (num_dealt_ < deck_.size()) std::swap(deck_[num_dealt_], deck_[num_dealt_ + draw(deck_.size() - num_dealt_)]);
    return deck_[num_dealt_++ % deck_.size()];
  }

  std::vector<int32_t> deck_;
  size_t num_dealt_ = 0;
  uint64_t num_draws_ = 0;
};

}  // namespace

// Random bytes are slow to make, so a small pool of them repeats.
std::span<const std::byte> RandomOperands::random_blocks(Type type, size_t size_bytes) {
  if (type == staged_type_ && size_bytes <= staged_.size()) return staged_.first(size_bytes);
  std::vector<std::byte>& pool = pools_[type];
  if (pool.empty()) {
    pool.resize(row_bytes(type, kPoolWeights));
    fill_random_blocks(type, 1, kWeightRms, pool);
  }
  if (staging_.size() < size_bytes) staging_ = std::vector<std::byte>(size_bytes);
  for (size_t done = 0; done < size_bytes; done += pool.size()) {
    std::memcpy(&staging_[done], pool.data(), std::min(pool.size(), size_bytes - done));
  }
  staged_type_ = type;
  staged_ = std::span(staging_).first(size_bytes);
  return staged_;
}

const Matrix* RandomOperands::load(TensorView view) {
  const size_t needed = backend_.matrix_bytes(view, Backend::Use::kProduct);
  if (needed > backend_.available_bytes()) fail("too little memory for another {} of weights", format_bytes(needed));
  const auto blocks = random_blocks(view.type, view.size_bytes());
  view.data = blocks.data();
  Matrix matrix = backend_.load(view, Backend::Use::kProduct);
  if (!matrix.packed) matrix.source.data = sources_.emplace_back(blocks.begin(), blocks.end()).data();
  return &matrices_.emplace_back(matrix);
}

void RandomOperands::load_copies(const Kernel::Weights& weights, size_t num_copies) {
  if (weights != loaded_) {
    copies_.clear();
    matrices_.clear();
    sources_.clear();
    loaded_ = weights;
  }
  const size_t num_loaded = copies_.size();
  copies_.resize(std::max(num_loaded, num_copies));
  const auto fresh = std::span(copies_).subspan(num_loaded);
  const TensorView first = {weights.type, weights.columns, weights.rows, std::max(1, weights.num_experts)};
  for (Mlp& copy : fresh) copy.gate = load(first);
  if (weights.num_experts == 0) return;
  for (Mlp& copy : fresh) copy.up = load(first);
  for (Mlp& copy : fresh) copy.down = load({weights.down_type, weights.rows, weights.columns, weights.num_experts});
}

Buffer RandomOperands::upload(std::span<const std::byte> bytes) {
  Buffer buffer = backend_.allocate(bytes.size());
  backend_.write(buffer.get(), bytes);
  return buffer;
}

Workload RandomOperands::prepare(const Kernel& kernel, size_t rotation_bytes, size_t max_operations) {
  const size_t input_bytes = sizeof(float) * kernel.num_tokens * kernel.weights.columns;
  if (input_bytes > input_bytes_) {
    std::vector<std::byte> values(input_bytes);
    fill_random_blocks(Type::kF32, 2, 1, values);
    input_ = upload(values);
    input_bytes_ = input_bytes;
  }
  output_ = backend_.allocate(sizeof(float) * kernel.num_tokens * kernel.output_width());

  const size_t bytes = unit_bytes(kernel.weights);
  const size_t num_units = ceil_div(rotation_bytes, bytes);
  const size_t num_copies = std::min(max_operations, ceil_div(num_units, std::max(1, kernel.weights.num_experts)));
  load_copies(kernel.weights, num_copies);
  if (kernel.has_experts()) {
    const size_t num_windows = std::clamp(ceil_div(num_units, kernel.routes_per_token), num_copies, max_operations);
    return expert_workload(kernel, kernel.phase == Phase::kDecode ? num_windows : num_copies);
  }
  Workload workload = {{}, static_cast<double>(bytes)};
  for (const Mlp& copy : std::span(copies_).first(num_copies)) {
    workload.operations.emplace_back(Project{{as<float>(input_)}, {{copy.gate, {as<float>(output_)}}}});
  }
  return workload;
}

Workload RandomOperands::expert_workload(const Kernel& kernel, size_t num_operations) {
  // Each operation's routes start on a boundary of 16 bytes.
  const size_t num_routes = static_cast<size_t>(kernel.num_tokens) * kernel.routes_per_token;
  const size_t stride = round_up(num_routes, 4);
  std::vector<Router> routers(copies_.size(), Router(kernel.weights.num_experts));
  std::vector<int32_t> experts;
  int64_t num_read = 0;
  for (size_t i = 0; i < num_operations; ++i) {
    for (int token = 0; token < kernel.num_tokens; ++token)
      routers[i % routers.size()].add_token(kernel, token == 0, experts);
    std::vector<int> is_read(kernel.weights.num_experts);
    for (const int32_t expert : std::span(experts).last(num_routes)) is_read[expert] = 1;
    num_read += std::ranges::count(is_read, 1);
    experts.resize((i + 1) * stride);
  }
  const std::vector<float> weights(num_routes, 1.0F / static_cast<float>(kernel.routes_per_token));
  route_experts_ = upload(std::as_bytes(std::span(experts)));
  route_weights_ = upload(std::as_bytes(std::span(weights)));

  Workload workload = {
      {}, static_cast<double>(unit_bytes(kernel.weights) * num_read) / static_cast<double>(num_operations)};
  for (size_t i = 0; i < num_operations; ++i) {
    // The first routes run last, so that the output does not depend on the number of operations.
    const size_t turn = (i + 1) % num_operations;
    const Routes routes = {kernel.routes_per_token, as<int32_t>(route_experts_) + turn * stride,
                           as<float>(route_weights_)};
    workload.operations.emplace_back(FeedForward{.input = {as<float>(input_)},
                                                 .experts = copies_[turn % copies_.size()],
                                                 .routes = routes,
                                                 .output = {as<float>(output_)}});
  }
  return workload;
}

std::string RandomOperands::take_output_hash(const Kernel& kernel) {
  std::vector<uint32_t> words(static_cast<size_t>(kernel.num_tokens) * kernel.output_width());
  backend_.read(output_.get(), std::as_writable_bytes(std::span(words)));
  backend_.zero(output_.get(), std::span(words).size_bytes());
  return hash_of(words);
}

}  // namespace basalt::app
