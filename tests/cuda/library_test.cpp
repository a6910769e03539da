// The public kernels on a GPU. The parity suites hold the products to their contracts; here they show that each
// argument arrives.

#include <gmock/gmock.h>

#include <cmath>
#include <cstring>
#include <deque>
#include <future>
#include <limits>

#include "backends/backends.h"
#include "backends/cuda/memory.h"
#include "basalt/cuda.h"
#include "base/fail.h"
#include "formats/half.h"

namespace basalt {
namespace {

using enum Type;
using Kind = kernels::Tokens::Kind;
using Floats = std::vector<float>;

// Device memory between guards, all poisoned: NaN as floats and as halves. The stream waits for its copies.
class Guarded {
 public:
  explicit Guarded(size_t size_bytes)
      : size_bytes_(size_bytes), memory_(cuda::allocate_device(size_bytes + 2 * kGuardBytes)) {
    cuda::check(cudaMemsetAsync(memory_.get(), kPoison, size_bytes + 2 * kGuardBytes, cudaStreamPerThread), "poison");
  }

  template <class T>
  explicit Guarded(const std::vector<T>& values) : Guarded(values.size() * sizeof(T)) {
    copy(as<std::byte>(), values.data(), size_bytes_);
  }

  template <class T = float>
  T* as() const {
    return reinterpret_cast<T*>(memory_.get() + kGuardBytes);
  }
  kernels::Memory memory() const { return {as<std::byte>(), size_bytes_}; }

  void check_guards() const {
    for (const std::byte* guard : {memory_.get(), as<std::byte>() + size_bytes_}) {
      std::vector<uint8_t> bytes(kGuardBytes);
      copy(bytes.data(), guard, kGuardBytes);
      if (bytes != std::vector(kGuardBytes, kPoison)) fail("stray write beside {} bytes", size_bytes_);
    }
  }

  template <class T = float>
  std::vector<T> read() const {
    check_guards();
    std::vector<T> values(size_bytes_ / sizeof(T));
    copy(values.data(), as<std::byte>(), size_bytes_);
    return values;
  }

 private:
  static constexpr size_t kGuardBytes = 1024;
  static constexpr uint8_t kPoison = 0xFF;

  static void copy(void* to, const void* from, size_t size_bytes) {
    if (size_bytes == 0) return;
    cuda::check(cudaMemcpyAsync(to, from, size_bytes, cudaMemcpyDefault, cudaStreamPerThread), "copy");
    cuda::check(cudaStreamSynchronize(cudaStreamPerThread), "copy");
  }

  size_t size_bytes_;
  Buffer memory_;
};

Floats random_floats(size_t count, uint64_t seed) {
  Floats values(count);
  fill_random_blocks(kF32, seed, 1, std::as_writable_bytes(std::span(values)));
  return values;
}

// The same random weights on the host, for the reference, and packed on the GPU.
struct Weights {
  Weights(const kernels::Gpu& gpu, const kernels::Shape& shape, uint64_t seed)
      : blocks(kernels::file_bytes(shape)),
        host{{shape.type, shape.columns, shape.rows, shape.count, blocks.data()}, {}},
        memory(kernels::packed_bytes(shape)) {
    fill_random_blocks(shape.type, seed, 1 / std::sqrt(static_cast<float>(shape.columns)), blocks);
    packed = gpu.pack(shape, Guarded(blocks).as(), memory.memory(), cudaStreamPerThread);
    memory.check_guards();
  }

  std::vector<std::byte> blocks;
  Matrix host;
  Guarded memory;
  kernels::Matrix packed;
};

// Describes the first half that is not the rounded value, if there is one.
std::string first_difference(const uint16_t* halves, const Floats& values) {
  std::vector<uint16_t> expected(values.size());
  std::ranges::transform(values, expected.begin(), [](float value) { return Half::from(value).bits; });
  if (values.empty() || std::memcmp(halves, expected.data(), expected.size() * sizeof(uint16_t)) == 0) return "";
  const auto index = std::mismatch(expected.begin(), expected.end(), halves).second - halves;
  return str("value {} is {:#06x}, not {:#06x}", index, halves[index], expected[index]);
}

// NaN if any value is.
double relative_error(const Floats& got, const Floats& expected) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(got.at(i) - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(error / size);
}

class Library : public testing::Test {
 protected:
  void SetUp() override {
    if (!cuda_available()) GTEST_SKIP() << "This machine has no GPU";
    gpu.emplace();
  }

  const Weights& weights(const kernels::Shape& shape) { return weights_.emplace_back(*gpu, shape, weights_.size()); }

  std::string expansion_failure(const kernels::Shape& shape) const {
    const Weights source(*gpu, shape, shape.rows);
    const size_t num_rows = static_cast<size_t>(shape.rows) * shape.count;
    const Guarded out(num_rows * shape.columns * sizeof(uint16_t));
    gpu->expand(source.packed, out.as<uint16_t>(), cudaStreamPerThread);
    const auto halves = out.read<uint16_t>();
    Floats values(shape.columns);
    for (size_t row = 0; row < num_rows; ++row) {
      decode(shape.type, source.host.source.row(static_cast<int64_t>(row)), values);
      const std::string difference = first_difference(&halves[row * shape.columns], values);
      if (!difference.empty()) return str("{}x{}, row {}: {}\n", shape.columns, shape.rows, row, difference);
    }
    return "";
  }

  // Through a graph, which refuses allocation and waiting, and with no more scratch than the call asks for.
  template <class Call>
  void run_captured(const Call& call) const {
    const Guarded scratch(gpu->scratch_bytes(call));
    cudaGraph_t graph = nullptr;
    cuda::check(cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeGlobal), "record a graph");
    EXPECT_NO_THROW(gpu->run(call, scratch.memory(), cudaStreamPerThread));
    cuda::check(cudaStreamEndCapture(cudaStreamPerThread, &graph), "record a graph");
    const cuda::Owned<cudaGraph_t, cudaGraphDestroy> owned_graph(graph);
    cudaGraphExec_t executable = nullptr;
    cuda::check(cudaGraphInstantiate(&executable, graph), "build a graph");
    const cuda::Owned<cudaGraphExec_t, cudaGraphExecDestroy> owned_executable(executable);
    cuda::check(cudaGraphLaunch(executable, cudaStreamPerThread), "launch a graph");
    scratch.check_guards();
  }

  std::optional<kernels::Gpu> gpu;

 private:
  std::deque<Weights> weights_;
};

// A thread for each format, since the reference takes far longer than the GPU.
TEST_F(Library, ExpansionHasTheBitsOfTheReference) {
  const auto failures_of = [this](const TypeInfo& info) {
    std::vector<kernels::Shape> shapes = {{info.type, 3 * std::max(32, info.block_size), 37, 3}};
    for (const int rows : {10240, 12288, 6144}) shapes.push_back({info.type, 2560, rows});
    shapes.push_back({info.type, 10240, 324});
    for (const int columns : {2560, round_up(640, info.block_size), 6144}) {
      for (const int rows : {100, 48}) shapes.push_back({info.type, columns, rows});
    }
    std::string failures;
    for (const kernels::Shape& shape : shapes) failures += expansion_failure(shape);
    return failures;
  };
  std::vector<std::future<std::string>> results;
  for (const TypeInfo& info : all_types()) results.push_back(std::async(std::launch::async, failures_of, info));
  for (size_t i = 0; i < results.size(); ++i) EXPECT_EQ(results[i].get(), "") << all_types()[i].name;
}

TEST_F(Library, ConversionHasTheBitsOfTheReferenceAtAnyLength) {
  // Zeros, ties, subnormals and overflow, then random values of every size.
  Floats values = {0.0F,       -0.0F, 1 + 0x1p-11F, 1 + 0x3p-11F, 0x1p-25F,
                   0x1.8p-24F, 65519, 65520,        -1e30F,       std::numeric_limits<float>::infinity()};
  for (const float value : random_floats(100'000, 1)) {
    values.push_back(std::ldexp(value, static_cast<int>(values.size() % 45) - 27));
  }
  for (const size_t first : {size_t{0}, size_t{1004}, values.size() - 40}) {
    for (size_t count = first; count <= first + 40; ++count) {
      const Floats part(values.data(), values.data() + count);
      const Guarded in(part);
      const Guarded out(count * sizeof(uint16_t));
      gpu->convert_to_half(in.as(), count, out.as<uint16_t>(), cudaStreamPerThread);
      ASSERT_EQ(first_difference(out.read<uint16_t>().data(), part), "") << count << " values";
    }
  }
}

TEST_F(Library, Product) {
  constexpr size_t kColumns = 2560;
  constexpr float kEpsilon = 0.5F;  // Large enough to show.
  const Weights& stored = weights({kIQ3_S, kColumns, 100});
  const Weights& added = weights({kBF16, kColumns, 48});
  const Floats gains = random_floats(kColumns, 1);
  for (const kernels::Tokens tokens : {kernels::Tokens{1}, {64}, {150, Kind::kPrompt}}) {
    const size_t count = tokens.count;
    const Floats x = random_floats(count * kColumns, 2);
    Floats y(count * 100);
    Floats sum = random_floats(count * 48, 3);
    const Guarded device_x(x);
    const Guarded device_gains(gains);
    const Guarded device_y(y.size() * sizeof(float));
    const Guarded device_sum(sum);

    run_captured(kernels::Product{tokens,
                                  {device_x.as(), device_gains.as(), kEpsilon},
                                  {{stored.packed, {device_y.as()}}, {added.packed, {device_sum.as(), true}}}});
    run_reference({tokens.count},
                  Project{{x.data(), {gains.data(), kEpsilon}},
                          {{&stored.host, {y.data()}}, {&added.host, {sum.data(), Output::Mode::kAdd}}}});
    EXPECT_LT(relative_error(device_y.read(), y), 1.2e-2) << count << " tokens";
    EXPECT_LT(relative_error(device_sum.read(), sum), 9e-4) << count << " tokens";
  }
}

TEST_F(Library, RoutingAndExpertLayer) {
  constexpr size_t kWidth = 256;
  constexpr int kExperts = 12;
  constexpr int kPerToken = 3;
  const auto make_mlp = [&](int hidden, int count) {
    const Weights& gate = weights({kIQ2_XS, kWidth, hidden, count});
    const Weights& up = weights({kQ6_K, kWidth, hidden, count});
    const Weights& down = weights({kIQ4_NL, hidden, kWidth, count});
    return std::pair(Mlp{&gate.host, &up.host, &down.host}, kernels::Mlp{gate.packed, up.packed, down.packed});
  };
  const auto [experts, device_experts] = make_mlp(96, kExperts);
  const auto [shared, device_shared] = make_mlp(160, 1);

  for (const kernels::Tokens tokens : {kernels::Tokens{4}, {150, Kind::kPrompt}}) {
    const size_t count = tokens.count;
    const Floats x = random_floats(count * kWidth, 1);
    const Floats logits = random_floats(count * kExperts, 2);
    const Floats gate = random_floats(count, 3);
    std::vector<int32_t> chosen(count * kPerToken);
    Floats route_weights(chosen.size());
    Floats y(x.size());
    const Routes routes = {kPerToken, chosen.data(), route_weights.data()};
    run_reference({tokens.count}, Route{logits.data(), kExperts, routes});
    run_reference({tokens.count}, FeedForward{{x.data()}, experts, routes, shared, gate.data(), {y.data()}});

    for (const bool routes_itself : {false, true}) {
      SCOPED_TRACE(str("{} tokens, {} logits", count, routes_itself ? "with" : "without"));
      const Guarded device_x(x);
      const Guarded device_logits(logits);
      const Guarded device_gate(gate);
      const Guarded device_chosen(chosen.size() * sizeof(int32_t));
      const Guarded device_weights(chosen.size() * sizeof(float));
      const Guarded device_y(y.size() * sizeof(float));
      const kernels::Routes device_routes = {kPerToken, device_chosen.as<int32_t>(), device_weights.as()};
      if (!routes_itself) {
        gpu->run(kernels::Routing{tokens.count, device_logits.as(), kExperts, device_routes}, cudaStreamPerThread);
      }
      run_captured(kernels::ExpertLayer{.tokens = tokens,
                                        .input = {device_x.as()},
                                        .experts = device_experts,
                                        .logits = routes_itself ? device_logits.as() : nullptr,
                                        .routes = device_routes,
                                        .shared = device_shared,
                                        .shared_gate = device_gate.as(),
                                        .output = {device_y.as()}});
      EXPECT_EQ(device_chosen.read<int32_t>(), chosen);
      EXPECT_LT(relative_error(device_weights.read(), route_weights), 2e-6);
      EXPECT_LT(relative_error(device_y.read(), y), 2e-2);
    }
  }
}

TEST_F(Library, EveryCallValidatesBeforeItLaunches) {
  const auto expect_refusal = [](const std::function<void()>& call, const std::string& message) {
    EXPECT_THAT(call, testing::ThrowsMessage<Error>(testing::HasSubstr(message)));
  };
  const kernels::Matrix matrix = weights({kQ4_K, 256, 16}).packed;
  const Guarded in(random_floats(256, 1));
  const Guarded out(kernels::packed_bytes(matrix.shape));
  const kernels::Product product = {{1, Kind::kPrompt}, {in.as()}, {{matrix, {out.as()}}}};
  const size_t needed = gpu->scratch_bytes(product);
  const Guarded too_small(needed - 1);

  expect_refusal([&] { gpu->run(product, too_small.memory(), nullptr); }, str("needs {} bytes", needed));
  expect_refusal([&] { gpu->pack({kQ4_K, 256, 17}, in.as(), out.memory(), nullptr); }, "the packed matrix needs");
  expect_refusal([&] { gpu->pack({kQ4_K, 640, 1}, in.as(), out.memory(), nullptr); }, "a multiple of 256 columns");
  expect_refusal([&] { gpu->pack(matrix.shape, nullptr, out.memory(), nullptr); }, "a null pointer");
  expect_refusal([&] { gpu->expand({matrix.shape}, out.as<uint16_t>(), nullptr); }, "a null pointer");
  expect_refusal([&] { gpu->expand(matrix, out.as<uint16_t>() + 1, nullptr); }, "a multiple of 16");
  expect_refusal([&] { gpu->convert_to_half(in.as() + 1, 8, out.as<uint16_t>(), nullptr); }, "a multiple of 16");
  expect_refusal([&] { gpu->run(kernels::Product{{65}, product.input, product.targets}, {}, nullptr); }, "1 to 64");
  expect_refusal([&] { gpu->run(kernels::Routing{1, in.as(), 4, {5}}, nullptr); }, "1 to 4 routes");
  expect_refusal([&] { gpu->run(kernels::ExpertLayer{}, {}, nullptr); }, "a null pointer");
  EXPECT_THAT(out.read<uint8_t>(), testing::Each(0xFF));
}

}  // namespace
}  // namespace basalt
