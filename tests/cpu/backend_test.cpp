// What the parity suites leave open: other instruction sets and thread counts, the ends of the integer ranges, memory.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "backends/backends.h"
#include "backends/cpu/instruction_set.h"
#include "backends/host/pages.h"
#include "basalt/engine.h"
#include "gguf/scratch.h"
#include "ops/compare.h"
#include "ops/parity.h"

namespace basalt::parity {
namespace {

// ops_test has the best one, on two threads.
std::vector<Device> other_instruction_sets() {
  std::vector<Device> devices;
  for (const std::string_view name : cpu::instruction_sets()) {
    if (name == cpu::instruction_sets().front()) continue;
    devices.push_back({std::string(name), [name] { return cpu::use_instruction_set(name), make_cpu_backend(3); }});
  }
  return devices;
}

INSTANTIATE_TEST_SUITE_P(, Parity, testing::ValuesIn(other_instruction_sets()), testing::PrintToStringParamName());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Parity);

// A row of one block for each repeated byte, so that some rows have nothing but the highest code, or the lowest.
std::vector<std::byte> uniform_blocks(const TypeInfo& info) {
  std::vector<std::byte> blocks(size_t{256} * info.block_bytes);
  for (size_t i = 0; i < blocks.size(); ++i) blocks[i] = static_cast<std::byte>(i / info.block_bytes);
  return blocks;
}

// Random data is far from the sums at which 16 bits overflow. Here activations are 127 with each row's own signs.
TEST(Cpu, LargestSumsAreExact) {
  constexpr int kRows = 256;
  for (const std::string_view instruction_set : cpu::instruction_sets()) {
    cpu::use_instruction_set(instruction_set);
    const auto backend = make_cpu_backend(1);
    for (const TypeInfo& info : all_types()) {
      const size_t width = info.block_size;
      if (width == 1) continue;
      const std::vector<std::byte> blocks = uniform_blocks(info);
      const Matrix matrix =
          backend->load({info.type, info.block_size, kRows, 1, blocks.data()}, Backend::Use::kProduct);
      std::vector<float> x(kRows * width);
      decode(info.type, blocks.data(), x);
      for (float& value : x) value = std::copysign(1.0F, value);

      for (const int window : {1, kMaxWindow}) {
        std::vector<float> y(size_t{kRows} * window);
        for (int row = 0; row < kRows; ++row) {
          if (row % window == 0)
            backend->compile({window}, {Project{{&x[row * width]}, {{&matrix, {y.data()}}}}})->run();
          const float got = y[row % window * kRows + row];
          const float expected = decode_product(info.type, matrix.source.row(row), {&x[row * width], width});
          ASSERT_TRUE(got == expected || (std::isnan(got) && std::isnan(expected)))
              << str("{} {}, row {}, window {}: {}, not {}", instruction_set, info.name, row, window, got, expected);
        }
      }
    }
  }
}

TEST(Cpu, RoomyLayoutsChangeNoBit) {
  for (const std::string_view instruction_set : cpu::instruction_sets()) {
    cpu::use_instruction_set(instruction_set);
    const auto backend = make_cpu_backend(2);
    for (const TypeInfo& info : all_types()) {
      const auto run = [&](Backend::Use use) {
        Rig rig(*backend, 30, 30, [&](Rig& r) -> std::vector<Operation> {
          const Matrix* matrix = r.matrix(info.type, 1024, 100, 1, 1, use);
          return {Project{{r.input(r.random_rows(1024))}, {{matrix, {r.output({"y", 100})}}}}};
        });
        return rig.run({decoding(1), decoding(2), decoding(4), decoding(23)});
      };
      EXPECT_EQ(differs_from(run(Backend::Use::kRoomyProduct), run(Backend::Use::kProduct)), "") << info.name;
    }
  }
}

TEST(Cpu, MappedExpertsChangeNoBit) {
  constexpr int kTokens = 60;
  cpu::use_instruction_set(cpu::instruction_sets().front());
  const auto backend = make_cpu_backend(2);
  for (const TypeInfo& info : all_types()) {
    const auto run = [&](Backend::Use use) {
      Rig rig(*backend, kTokens, 3, [&](Rig& r) -> std::vector<Operation> {
        const auto stack = [&](int columns, int rows) { return r.matrix(info.type, columns, rows, 4, 1, use); };
        return {FeedForward{.input = {r.input(r.random_rows(512))},
                            .experts = {stack(512, 256), stack(512, 256), stack(256, 512)},
                            .routes = {2, r.input(std::vector{0, 3, 3, 1, 2, 3}), r.input(r.random_rows(2))},
                            .output = {r.output({"y", 512})}}};
      });
      return rig.run({decoding(1), decoding(4), prompt(kTokens - 5)});
    };
    EXPECT_EQ(backend->matrix_bytes({info.type, 512, 256, 4}, Backend::Use::kMapped), 0U);
    EXPECT_EQ(differs_from(run(Backend::Use::kMapped), run(Backend::Use::kProduct)), "") << info.name;
  }
}

TEST(Cpu, ThreadCountChangesNoBit) {
  cpu::use_instruction_set(cpu::instruction_sets().front());
  std::vector<int32_t> tokens(300);
  std::iota(tokens.begin(), tokens.end(), 0);
  for (const char* name : {"llama", "qwen35moe", "qwen4exp"}) {
    const Model model = Model::open(str("tests/data/golden/{}.gguf", name));
    const auto outputs = [&](int num_threads) {
      Engine engine(model, {.device = basalt::Device::kCpu, .num_threads = num_threads});
      std::vector<float> all;
      for (const int window : {0, 7}) {
        engine.compute_logits(tokens, {.window = window}, [&](int /*position*/, std::span<const float> logits) {
          all.insert(all.end(), logits.begin(), logits.end());
        });
      }
      return all;
    };
    const std::vector<float> alone = outputs(1);
    for (const int num_threads : {2, 7}) EXPECT_TRUE(outputs(num_threads) == alone) << name << " " << num_threads;
  }
}

TEST(Cpu, PackedExpertsAreWithinFivePercentOfTheirFile) {
  const auto backend = make_cpu_backend(1);
  for (const TypeInfo& info : all_types()) {
    const TensorView experts = {info.type, 2560, 640, 512};
    const size_t packed_bytes = backend->matrix_bytes(experts, Backend::Use::kProduct);
    EXPECT_LE(packed_bytes * 100, experts.size_bytes() * 105) << info.name;
  }
}

TEST(Cpu, RefusesBadSettings) {
  EXPECT_EQ(error_of([] { make_cpu_backend(100000); }), "the number of threads must be from 1 to 1024, not 100000");
  EXPECT_THAT(error_of([] { cpu::use_instruction_set("MMX"); }), testing::HasSubstr("'MMX' is not available"));
}

TEST(HugePageArena, BuffersAreZeroedApartAndOutliveIt) {
  const std::vector<size_t> sizes = {1, 100, 5 << 20, 17 << 20, 15 << 20, 15 << 20, 15 << 20, 15 << 20, 64};
  std::vector<Buffer> buffers;
  {
    HugePageArena arena;
    for (const size_t size : sizes) buffers.push_back(arena.allocate(size));
  }
  for (size_t i = 0; i < sizes.size(); ++i) {
    EXPECT_EQ(reinterpret_cast<uintptr_t>(buffers[i].get()) % 64, 0U);
    EXPECT_EQ(buffers[i].get()[0] | buffers[i].get()[sizes[i] - 1], std::byte{0});
    std::memset(buffers[i].get(), 1, sizes[i]);
  }
}

}  // namespace
}  // namespace basalt::parity
