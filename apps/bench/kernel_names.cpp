#include "bench/kernel_names.h"

#include <algorithm>
#include <charconv>
#include <optional>

#include "base/fail.h"
#include "ops/feed_forward.h"

namespace basalt::app {
namespace {

using enum Type;

constexpr int kMaxWidth = 1 << 20;
constexpr int kMaxPrompt = 1 << 16;
constexpr int64_t kMaxElements = int64_t{1} << 30;  // In a matrix, an input or an output.

struct Layer {
  int per_token = 10;
  int num_experts = 512;
  int width = 2560;
  int hidden = 640;

  bool operator==(const Layer&) const = default;
};

Kernel expert_kernel(Type gate_up, Type down, const Layer& layer, int num_tokens, bool skewed = false) {
  return {{gate_up, layer.width, layer.hidden, layer.num_experts, down},
          num_tokens,
          num_tokens <= kMaxWindow ? Phase::kDecode : Phase::kPrompt,
          layer.per_token,
          skewed};
}

std::vector<Kernel> standard_kernels(bool on_gpu) {
  const int prompt = on_gpu ? 2048 : 512;
  std::vector<Kernel> kernels;
  const auto add_matrix = [&](Type type, int columns, int rows, bool with_prompt) {
    for (const int num_tokens : {1, 4, 8}) kernels.push_back({{type, columns, rows}, num_tokens});
    if (with_prompt) kernels.push_back({{type, columns, rows}, prompt, Phase::kPrompt});
  };
  const auto add_experts = [&](Type gate_up, Type down, const Layer& layer) {
    for (const int num_tokens : {1, 2, 3, 4, prompt})
      kernels.push_back(expert_kernel(gate_up, down, layer, num_tokens));
    if (on_gpu) kernels.push_back(expert_kernel(gate_up, down, layer, 8192));
    kernels.push_back(expert_kernel(gate_up, down, layer, prompt, true));
  };

  for (const TypeInfo& info : on_gpu ? all_types() : std::span<const TypeInfo>()) {
    for (const auto& [columns, rows] :
         {std::pair(2560, 10240), {2560, 12288}, {2560, 6144}, {10240, 324}, {2560, 48}}) {
      kernels.push_back({.weights = {info.type, columns, rows}, .expands = true});
    }
  }
  for (const TypeInfo& info : all_types()) add_matrix(info.type, 2560, 10240, true);
  for (const Type type : {kBF16, kIQ3_S, kQ4_K}) {
    add_matrix(type, 6144, 2560, false);
    add_matrix(type, 10240, 324, false);
    add_matrix(type, 2560, 48, false);
  }
  for (const Type type : {kIQ3_S, kQ4_K}) {
    add_matrix(type, 2048, 8192, true);
    add_matrix(type, 4096, 14336, true);
  }
  for (const Type type : {kQ8_0, kIQ4_NL}) add_matrix(type, 896, 4864, true);

  for (const Type type : {kIQ3_S, kQ6_K, kIQ2_XS, kQ2_0, kIQ2_S, kIQ3_XXS, kIQ2_XXS, kIQ1_M})
    add_experts(type, kQ2_0, {});
  add_experts(kIQ3_S, kIQ4_NL, {});
  add_experts(kQ4_K, kQ8_0, {});
  add_experts(kQ4_K, kQ5_K, {8, 256, 2048, 512});
  return kernels;
}

// Takes a name apart from the left. Each function fails by returning false.
class NameReader {
 public:
  explicit NameReader(std::string_view name) : rest_(name) {}

  bool skip(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  bool number(int& value, int highest) {
    const auto [end, error] = std::from_chars(rest_.begin(), rest_.end(), value);
    rest_ = {end, rest_.end()};
    return error == std::errc() && value >= 1 && value <= highest;
  }

  bool type(Type& value) {
    const std::string_view word = rest_.substr(0, rest_.find_first_of("+/"));
    const std::optional<Type> found = type_from_name(word);
    value = found.value_or(value);
    return found && skip(word);
  }

  bool shape(int& columns, int& rows) {
    return skip("/") && number(columns, kMaxWidth) && skip("x") && number(rows, kMaxWidth);
  }

  bool tokens(int& count, int highest) { return skip("/t") && number(count, highest); }
  bool at_end() const { return rest_.empty(); }
  bool at_tokens() const { return rest_.starts_with("/t"); }

 private:
  std::string_view rest_;
};

std::optional<Kernel> parse(std::string_view name) {
  NameReader reader(name);
  Kernel kernel;
  Kernel::Weights& weights = kernel.weights;
  if (reader.skip("experts/")) {
    Layer layer;
    const bool valid = reader.type(weights.type) && reader.skip("+") && reader.type(weights.down_type) &&
                       (reader.at_tokens() ||
                        (reader.skip("/") && reader.number(layer.per_token, kMaxRoutesPerToken) && reader.skip("of") &&
                         reader.number(layer.num_experts, kMaxExperts) && reader.shape(layer.width, layer.hidden))) &&
                       reader.tokens(kernel.num_tokens, kMaxPrompt) && layer.per_token <= layer.num_experts;
    const bool skewed = reader.skip("/skewed");
    if (!valid || !reader.at_end()) return std::nullopt;
    return expert_kernel(weights.type, weights.down_type, layer, kernel.num_tokens, skewed);
  }
  if (reader.skip("matmul/")) {
    kernel.phase = Phase::kPrompt;
  } else if (reader.skip("dequantize/")) {
    kernel.expands = true;
  } else if (!reader.skip("matvec/")) {
    return std::nullopt;
  }
  const bool valid =
      reader.type(weights.type) && reader.shape(weights.columns, weights.rows) &&
      (kernel.expands || reader.tokens(kernel.num_tokens, kernel.phase == Phase::kPrompt ? kMaxPrompt : kMaxWindow)) &&
      reader.at_end();
  return valid ? std::optional(kernel) : std::nullopt;
}

void validate(const Kernel& kernel, bool on_gpu) {
  if (kernel.expands && !on_gpu) fail("{}: only a GPU expands weights", kernel.name());
  if (kernel.skewed && (kernel.phase != Phase::kPrompt || kernel.weights.num_experts < 4 * Kernel::kBusyExperts)) {
    fail("{}: skewed routes need over {} tokens and at least {} experts", kernel.name(), kMaxWindow,
         4 * Kernel::kBusyExperts);
  }
  const auto check_input = [&](Type type, int width) {
    const int multiple = std::max(32, type_info(type).block_size);
    if (width % multiple != 0) {
      fail("{}: {} needs inputs that are a multiple of {} wide, not {}", kernel.name(), type_info(type).name, multiple,
           width);
    }
  };
  const Kernel::Weights& weights = kernel.weights;
  check_input(weights.type, weights.columns);
  if (kernel.has_experts()) check_input(weights.down_type, weights.rows);
  const int64_t widest = std::max(weights.columns, weights.rows);
  if (widest * std::max(kernel.num_tokens, std::min(weights.columns, weights.rows)) > kMaxElements) {
    fail("{}: a matrix, input or output may have at most 2^30 values", kernel.name());
  }
}

}  // namespace

double Kernel::num_flops() const {
  return 2.0 * weights.columns * weights.rows * num_tokens * (has_experts() ? 3 * routes_per_token : 1);
}

std::string Kernel::name() const {
  const std::string_view type = type_info(weights.type).name;
  const std::string shape = str("/{}x{}", weights.columns, weights.rows);
  if (expands) return str("dequantize/{}{}", type, shape);
  if (!has_experts()) return str("{}/{}{}/t{}", phase == Phase::kDecode ? "matvec" : "matmul", type, shape, num_tokens);
  const bool standard = Layer{routes_per_token, weights.num_experts, weights.columns, weights.rows} == Layer{};
  return str("experts/{}+{}{}/t{}{}", type, type_info(weights.down_type).name,
             standard ? "" : str("/{}of{}{}", routes_per_token, weights.num_experts, shape), num_tokens,
             skewed ? "/skewed" : "");
}

std::vector<Kernel> select_kernels(const std::vector<std::string>& wanted, bool on_gpu) {
  std::vector<Kernel> standard = standard_kernels(on_gpu);
  if (wanted.empty()) return standard;
  std::vector<Kernel> kernels;
  const auto add = [&](const Kernel& kernel) {
    if (std::ranges::count(kernels, kernel.name(), &Kernel::name) > 0) return;
    const auto last_alike = std::ranges::find(kernels.rbegin(), kernels.rend(), kernel.weights, &Kernel::weights);
    kernels.insert(last_alike == kernels.rend() ? kernels.end() : last_alike.base(), kernel);
  };
  for (const std::string& text : wanted) {
    if (const std::optional<Kernel> kernel = parse(text)) {
      validate(*kernel, on_gpu);
      add(*kernel);
      continue;
    }
    const auto matches = [&](const Kernel& kernel) { return kernel.name().starts_with(text); };
    if (std::ranges::none_of(standard, matches)) {
      fail("\"{}\" is neither a valid name, such as matvec/Q4_K/2560x10240/t1, nor the start of one that --list shows",
           text);
    }
    for (const Kernel& kernel : standard) {
      if (matches(kernel)) add(kernel);
    }
  }
  return kernels;
}

}  // namespace basalt::app
