#include "backends/cuda/validation.h"

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "ops/feed_forward.h"
#include "ops/linear.h"

namespace basalt::kernels {
namespace {

constexpr int kVectorAlignment = 16;
constexpr int kMemoryAlignment = 256;
constexpr int kColumnMultiple = 32;
constexpr int kMaxSide = 1 << 20;
constexpr int kMaxPrompt = 1 << 16;

void validate_count(std::string_view name, std::string_view things, int64_t count, int most) {
  if (count < 1 || count > most) fail("{} needs 1 to {} {}, not {}", name, most, things, count);
}

void validate_address(std::string_view name, const void* pointer, int alignment) {
  if (pointer == nullptr) fail("{} needs device memory, not a null pointer", name);
  if (const uintptr_t excess = reinterpret_cast<uintptr_t>(pointer) % alignment; excess != 0) {
    fail("{} needs an address that is a multiple of {}, not {} bytes past one", name, alignment, excess);
  }
}

void validate_sizes(std::string_view name, const Matrix& matrix, int columns, int rows, int count) {
  validate(name, matrix);
  const Shape& shape = matrix.shape;
  if (shape.columns != columns || shape.rows != rows || shape.count != count) {
    fail("{} needs columns x rows x count of {} x {} x {}, not {} x {} x {}", name, columns, rows, count, shape.columns,
         shape.rows, shape.count);
  }
}

void validate_input(const Tokens& tokens, const Input& input) {
  const bool window = tokens.kind == Tokens::Kind::kWindow;
  validate_count(window ? "a window" : "a prompt", "tokens", tokens.count, window ? kMaxWindow : kMaxPrompt);
  validate_pointer("the input", input.values);
  if (input.gains == nullptr) return;
  validate_pointer("the array of gains", input.gains);
  if (!std::isfinite(input.epsilon) || input.epsilon < 0) {
    fail("the norm needs a finite epsilon of 0 or more, not {}", input.epsilon);
  }
}

void validate_mlp(std::string_view owner, const Mlp& mlp, int width, int count) {
  const int hidden = mlp.gate.shape.rows;
  validate_sizes(str("{} gate matrix", owner), mlp.gate, width, hidden, count);
  validate_sizes(str("{} up matrix", owner), mlp.up, width, hidden, count);
  validate_sizes(str("{} down matrix", owner), mlp.down, hidden, width, count);
}

void validate_routes(const Routes& routes, int num_experts) {
  validate_count("routing", "experts", num_experts, kMaxExperts);
  validate_count("a token", "routes", routes.per_token, std::min(num_experts, kMaxRoutesPerToken));
  validate_pointer("the array of routes' experts", routes.experts);
  validate_pointer("the array of routes' weights", routes.weights);
}

// The addresses of an array of activations.
struct Extent {
  Extent(const float* values, const Tokens& tokens, int width)
      : begin(reinterpret_cast<uintptr_t>(values)), end(begin + sizeof(float) * tokens.count * width) {}

  bool overlaps(const Extent& other) const { return begin < other.end && other.begin < end; }

  uintptr_t begin;
  uintptr_t end;
};

}  // namespace

void validate_pointer(std::string_view name, const void* pointer) { validate_address(name, pointer, kVectorAlignment); }

void validate_memory(std::string_view name, Memory memory, size_t needed_bytes) {
  if (memory.size_bytes < needed_bytes) fail("{} needs {} bytes, not {}", name, needed_bytes, memory.size_bytes);
  if (needed_bytes > 0) validate_address(name, memory.data, kMemoryAlignment);
}

void validate(std::string_view name, const Shape& shape) {
  const auto id = static_cast<uint32_t>(shape.type);
  if (!type_from_id(id)) fail("{} needs a format that basalt/type.h lists, not number {}", name, id);
  validate_count(name, "columns", shape.columns, kMaxSide);
  validate_count(name, "rows", shape.rows, kMaxSide);
  validate_count(name, "matrices in its stack", shape.count, kMaxExperts);
  const TypeInfo& info = type_info(shape.type);
  if (const int multiple = std::max(kColumnMultiple, info.block_size); shape.columns % multiple != 0) {
    fail("{} needs a multiple of {} columns in {}, not {}", name, multiple, info.name, shape.columns);
  }
}

void validate(std::string_view name, const Matrix& matrix) {
  validate(name, matrix.shape);
  validate_address(name, matrix.packed, kMemoryAlignment);
}

void validate(const Product& product) {
  validate_input(product.tokens, product.input);
  validate_count("a product", "matrices", std::ssize(product.targets), Project::kMaxProjections);
  const int columns = product.targets.front().matrix.shape.columns;
  std::vector<Extent> taken = {{product.input.values, product.tokens, columns}};
  for (size_t i = 0; i < product.targets.size(); ++i) {
    const auto& [matrix, output] = product.targets[i];
    validate_sizes(str("matrix {}", i), matrix, columns, matrix.shape.rows, 1);
    validate_pointer(str("output {}", i), output.values);
    const Extent extent(output.values, product.tokens, matrix.shape.rows);
    if (std::ranges::any_of(taken, [&](const Extent& other) { return extent.overlaps(other); })) {
      fail("output {} needs memory of its own, but overlaps the input or another output", i);
    }
    taken.push_back(extent);
  }
}

void validate(const Routing& routing) {
  validate_count("routing", "tokens", routing.num_tokens, kMaxPrompt);
  validate_pointer("the array of logits", routing.logits);
  validate_routes(routing.routes, routing.num_experts);
}

void validate(const ExpertLayer& layer) {
  validate_input(layer.tokens, layer.input);
  if (!layer.experts && !layer.shared) fail("an expert layer needs routed experts, a shared one, or both");
  const int width = (layer.experts ? layer.experts : layer.shared)->gate.shape.columns;
  if (layer.experts) {
    const int num_experts = layer.experts->gate.shape.count;
    validate_mlp("the experts'", *layer.experts, width, num_experts);
    validate_routes(layer.routes, num_experts);
  }
  if (layer.shared) validate_mlp("the shared expert's", *layer.shared, width, 1);
  if (layer.logits != nullptr) {
    if (!layer.experts) fail("logits need routed experts to choose from");
    validate_pointer("the array of logits", layer.logits);
  }
  if (layer.shared_gate != nullptr) {
    if (!layer.shared) fail("a shared gate needs a shared expert");
    validate_pointer("the shared gate", layer.shared_gate);
  }
  validate_pointer("the output", layer.output.values);
  const Extent input(layer.input.values, layer.tokens, width);
  if (layer.output.values != layer.input.values && input.overlaps({layer.output.values, layer.tokens, width})) {
    fail("the output needs the input's memory or its own, but overlaps a part of the input");
  }
}

}  // namespace basalt::kernels
