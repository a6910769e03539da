// The public kernels: each call validates its arguments, and puts them to a Queue as the operations of src/ops.

#include <atomic>
#include <deque>
#include <utility>

#include "backends/cuda/operations.h"
#include "backends/cuda/packed.h"
#include "backends/cuda/validation.h"
#include "base/fail.h"

namespace basalt::kernels {
namespace {

TensorView view_of(const Shape& shape, const void* blocks = nullptr) {
  return {shape.type, shape.columns, shape.rows, shape.count, static_cast<const std::byte*>(blocks)};
}

int current_gpu() {
  int index = 0;
  cuda::check(cudaGetDevice(&index), "find a GPU");
  return index;
}

// One valid call as operations, with the matrices that they point to.
class Call {
 public:
  explicit Call(const Product& product) : step_(translate(product.tokens)) {
    validate(product);
    Project op = {translate(product.input), {}};
    for (const auto& [matrix, output] : product.targets) op.targets.push_back({translate(matrix), translate(output)});
    operations_.emplace_back(std::move(op));
  }

  explicit Call(const Routing& routing) : step_{routing.num_tokens, Phase::kPrompt} {
    validate(routing);
    operations_.emplace_back(Route{routing.logits, routing.num_experts, translate(routing.routes)});
  }

  explicit Call(const ExpertLayer& layer) : step_(translate(layer.tokens)) {
    validate(layer);
    const basalt::Routes routes = translate(layer.routes);
    if (layer.logits != nullptr) operations_.emplace_back(Route{layer.logits, layer.experts->gate.shape.count, routes});
    operations_.emplace_back(FeedForward{.input = translate(layer.input),
                                         .experts = translate(layer.experts),
                                         .routes = routes,
                                         .shared = translate(layer.shared),
                                         .shared_gate = layer.shared_gate,
                                         .output = translate(layer.output)});
  }

  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  void enqueue(cuda::Queue& queue) const { cuda::enqueue(queue, step_, operations_); }

 private:
  static Step translate(const Tokens& tokens) {
    return {tokens.count, tokens.kind == Tokens::Kind::kWindow ? Phase::kDecode : Phase::kPrompt};
  }
  static basalt::Input translate(const Input& input) { return {input.values, {input.gains, input.epsilon}}; }
  static basalt::Routes translate(const Routes& routes) { return {routes.per_token, routes.experts, routes.weights}; }
  static basalt::Output translate(const Output& output) {
    return {output.values, output.accumulate ? basalt::Output::Mode::kAdd : basalt::Output::Mode::kStore};
  }

  const basalt::Matrix* translate(const Matrix& matrix) {
    const Buffer borrowed(Buffer(), static_cast<std::byte*>(matrix.packed));
    return &matrices_.emplace_back(view_of(matrix.shape), borrowed);
  }

  basalt::Mlp translate(const std::optional<Mlp>& mlp) {
    if (!mlp) return {};
    return {translate(mlp->gate), translate(mlp->up), translate(mlp->down)};
  }

  Step step_;
  std::deque<basalt::Matrix> matrices_;
  std::vector<Operation> operations_;
};

}  // namespace

class Gpu::Launcher {
 public:
  cuda::Queue queue(Stream stream, void* scratch = nullptr) const {
    return {device(), {}, stream, static_cast<std::byte*>(scratch)};
  }

  size_t scratch_bytes(const Call& call) const {
    cuda::Queue rehearsal = cuda::Queue::rehearsal(device(), {});
    call.enqueue(rehearsal);
    return rehearsal.peak_scratch_bytes();
  }

  void run(const Call& call, Memory scratch, Stream stream) const {
    validate_memory("the scratch memory", scratch, scratch_bytes(call));
    cuda::Queue launches = queue(stream, scratch.data);
    launches.follow(last_half_);
    call.enqueue(launches);
    last_half_ = launches.last_half();
  }

 private:
  const cuda::Device& device() const {
    if (const int current = current_gpu(); current != index_) {
      fail("these kernels need GPU {} to be current, not GPU {}", index_, current);
    }
    return device_;
  }

  int index_ = current_gpu();
  cuda::Device device_{false};
  // It lets one call stage its weights beside the last. Calls from several threads can spoil only that.
  mutable std::atomic<cuda::Half> last_half_ = cuda::Half::kNeither;
};

size_t file_bytes(const Shape& shape) {
  validate("a matrix", shape);
  return view_of(shape).size_bytes();
}

size_t packed_bytes(const Shape& shape) {
  validate("a matrix", shape);
  return cuda::packed_bytes(view_of(shape));
}

Gpu::Gpu() : launcher_(std::make_unique<Launcher>()) {}
Gpu::Gpu(Gpu&&) noexcept = default;
Gpu& Gpu::operator=(Gpu&&) noexcept = default;
Gpu::~Gpu() = default;

Matrix Gpu::pack(const Shape& shape, const void* blocks, Memory to, Stream stream) const {
  validate_memory("the packed matrix", to, packed_bytes(shape));
  validate_pointer("the source of the weights", blocks);
  cuda::Queue queue = launcher_->queue(stream);
  cuda::pack(queue, view_of(shape, blocks), static_cast<std::byte*>(to.data));
  cuda::check(cudaStreamSynchronize(stream), "pack a matrix");
  return {shape, to.data};
}

void Gpu::expand(const Matrix& matrix, uint16_t* out, Stream stream) const {
  validate("the matrix", matrix);
  validate_pointer("the output", out);
  cuda::Queue queue = launcher_->queue(stream);
  auto packed = cuda::PackedMatrix::of(queue.device(), view_of(matrix.shape), static_cast<std::byte*>(matrix.packed));
  for (size_t i = 0; std::cmp_less(i, matrix.shape.count); ++i, packed.data += packed.matrix_bytes()) {
    cuda::expand(queue, packed, out + i * packed.rows * packed.columns);
  }
}

void Gpu::convert_to_half(const float* values, size_t count, uint16_t* out, Stream stream) const {
  if (count == 0) return;
  validate_pointer("the input", values);
  validate_pointer("the output", out);
  cuda::Queue queue = launcher_->queue(stream);
  cuda::convert_to_half(queue, values, count, out);
}

size_t Gpu::scratch_bytes(const Product& product) const { return launcher_->scratch_bytes(Call(product)); }
size_t Gpu::scratch_bytes(const ExpertLayer& layer) const { return launcher_->scratch_bytes(Call(layer)); }

void Gpu::run(const Product& product, Memory scratch, Stream stream) const {
  launcher_->run(Call(product), scratch, stream);
}

void Gpu::run(const ExpertLayer& layer, Memory scratch, Stream stream) const {
  launcher_->run(Call(layer), scratch, stream);
}

void Gpu::run(const Routing& routing, Stream stream) const { launcher_->run(Call(routing), {}, stream); }

}  // namespace basalt::kernels
