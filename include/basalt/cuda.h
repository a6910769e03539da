#pragma once

// Basalt's GPU kernels, on the caller's own device memory and stream:
//
//     const basalt::kernels::Gpu gpu;
//     const Matrix matrix = gpu.pack({Type::kQ4_K, 2560, 10240}, blocks, packed, stream);
//     const Product product = {{3}, {x}, {{matrix, {y}}}};
//     gpu.run(product, scratch, stream);  // `scratch` has gpu.scratch_bytes(product).
//
// Every pointer is to device memory and aligned to 16 bytes. Activations are float32, [token][value], with no padding.
// A wrong shape, type, alignment or size throws basalt::Error, naming what was needed, before anything is launched.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "basalt/error.h"
#include "basalt/type.h"

struct CUstream_st;

namespace basalt::kernels {

using Stream = CUstream_st*;  // cudaStream_t

// Room for packed weights or for scratch, aligned to 256 bytes as cudaMalloc's is.
struct Memory {
  void* data = nullptr;
  size_t size_bytes = 0;
};

// `count` matrices, each from `columns` inputs to `rows` outputs: GGUF's [columns, rows, count]. Columns are a multiple
// of 32 and of the format's block size.
struct Shape {
  Type type = Type::kF32;
  int columns = 0;
  int rows = 0;
  int count = 1;
};

// The size of the weights as a GGUF file holds them, and as the kernels read them.
size_t file_bytes(const Shape& shape);
size_t packed_bytes(const Shape& shape);

// A view of packed weights. Their layout may change from one version of the library to the next.
struct Matrix {
  Shape shape;
  void* packed = nullptr;
};

struct Tokens {
  enum class Kind : uint8_t {
    kWindow,  // Up to 64, bound by memory. Each token's results have the bits that it would get alone.
    kPrompt,  // Up to 65,536, on fp16 tensor cores. The results are close to a window's, and the same on every run.
  };

  int count = 1;
  Kind kind = Kind::kWindow;
};

// With gains, one for each column, a token's x becomes gain * x / sqrt(mean(x^2) + epsilon) first.
struct Input {
  const float* values = nullptr;
  const float* gains = nullptr;
  float epsilon = 0;
};

struct Output {
  float* values = nullptr;
  bool accumulate = false;  // Adds to the values instead of replacing them.
};

// output = matrix * input, for 1 to 6 matrices of any formats. The input and the outputs do not overlap.
struct Product {
  struct Target {
    Matrix matrix;
    Output output;
  };

  Tokens tokens;
  Input input;
  std::vector<Target> targets;
};

// The experts that each token chose, [token][per_token], and their weights: up to 16 of up to 1,024.
struct Routes {
  int per_token = 0;
  int32_t* experts = nullptr;
  float* weights = nullptr;
};

// Picks each token's largest logits, in falling order with ties to the lower index, and weighs them by their softmax.
struct Routing {
  int num_tokens = 1;
  const float* logits = nullptr;  // [token][num_experts]
  int num_experts = 0;
  Routes routes;
};

// f(x) = down * (silu(gate * x) * (up * x)), as wide as x. The three may differ in format.
struct Mlp {
  Matrix gate;
  Matrix up;
  Matrix down;
};

// output = sum over routes of weight * f(x; expert)  +  sigmoid(shared_gate) * f(x; shared)
//
// Either term may be absent. The output is the input's memory, or does not overlap it.
struct ExpertLayer {
  Tokens tokens;
  Input input;
  std::optional<Mlp> experts = {};  // Stacks, with a matrix for each expert.
  // With logits, the layer does the Routing itself and writes the routes, which saves a window one kernel. Without, it
  // reads them, and cannot check that each token's experts exist and are distinct.
  const float* logits = nullptr;
  Routes routes = {};
  std::optional<Mlp> shared = {};
  const float* shared_gate = nullptr;  // A logit for each token. Without it the factor is 1.
  Output output;
};

// The kernels of the GPU that is current when it is made, and during every call. Threads may share it. It holds the
// formats' codebooks, so it must outlive the work that it has launched and the graphs that have captured it.
//
// Except for `pack`, a call only launches kernels: it allocates no device memory, waits for nothing, and can be
// captured in a graph.
class Gpu {
 public:
  Gpu();
  Gpu(Gpu&&) noexcept;
  Gpu& operator=(Gpu&&) noexcept;
  ~Gpu();

  // Repacks file_bytes(shape) at `blocks` into packed_bytes(shape) of `to`, without loss, and SYNCHRONIZES the stream.
  // It must, because kernels start early and read their weights while earlier kernels still run. For the same reason,
  // whoever moves packed weights synchronizes before they are used.
  Matrix pack(const Shape& shape, const void* blocks, Memory to, Stream stream) const;

  // out[matrix][row][column] = the weight as ggml decodes it, rounded to the nearest fp16.
  void expand(const Matrix& matrix, uint16_t* out, Stream stream) const;
  // out[i] = values[i], rounded to the nearest fp16.
  void convert_to_half(const float* values, size_t count, uint16_t* out, Stream stream) const;

  // What `run` needs, perhaps 0. It depends on the shapes, the tokens and the parts that are present, and fewer tokens
  // may need more. Scratch starts with any contents, and the calls on one stream can share it.
  size_t scratch_bytes(const Product& product) const;
  size_t scratch_bytes(const ExpertLayer& layer) const;

  void run(const Product& product, Memory scratch, Stream stream) const;
  void run(const ExpertLayer& layer, Memory scratch, Stream stream) const;
  void run(const Routing& routing, Stream stream) const;

 private:
  class Launcher;
  std::unique_ptr<const Launcher> launcher_;
};

}  // namespace basalt::kernels
