#include "backends/backends.h"
#include "backends/cpu/instruction_set.h"
#include "backends/cpu/layout.h"
#include "backends/cpu/operations.h"
#include "backends/host/host_backend.h"
#include "backends/host/limits.h"
#include "backends/host/pages.h"
#include "base/fail.h"

namespace basalt {
namespace {

constexpr int kMaxThreads = 1024;

// What the programs of a back end share.
struct Workspace {
  cpu::Pool pool;
  Buffer scratch;
  size_t scratch_bytes = 0;
};

class CpuProgram final : public Program {
 public:
  CpuProgram(Workspace& workspace, const Step& step, std::vector<Operation> operations)
      : workspace_(workspace), step_(step), operations_(std::move(operations)) {}

  void run() override { run_in(workspace_.scratch.get()); }

  // Returns the most scratch memory that an operation took. Without any, it is a rehearsal.
  size_t run_in(std::byte* scratch) {
    size_t most_bytes = 0;
    for (const Operation& operation : operations_) {
      cpu::Context context(workspace_.pool, scratch);
      std::visit([&](const auto& op) { cpu::execute(context, step_, op); }, operation);
      most_bytes = std::max(most_bytes, context.taken_bytes());
    }
    return most_bytes;
  }

 private:
  Workspace& workspace_;
  Step step_;
  std::vector<Operation> operations_;
};

class CpuBackend final : public HostBackend {
 public:
  explicit CpuBackend(int num_threads)
      : instruction_set_(cpu::current_instruction_set()), workspace_{cpu::Pool(num_threads), allocate(0)} {}

  std::string description() const override {
    const int num_threads = workspace_.pool.num_threads();
    return str("CPU, {}, {} thread{}", instruction_set_, num_threads, num_threads == 1 ? "" : "s");
  }

  size_t matrix_bytes(const TensorView& tensor, Use use) const override {
    return !is_packed(use) ? 0 : num_tiles(tensor) * cpu::tile_bytes(tensor, use == Use::kRoomyProduct);
  }

  Matrix load(const TensorView& tensor, Use use) override {
    if (!is_packed(use)) return {tensor, nullptr};
    if (num_tiles(tensor) * cpu::kTileRows > INT32_MAX)
      fail("a tensor has too many rows: {}", tensor.rows * tensor.count);
    const bool widen = use == Use::kRoomyProduct;
    Buffer tiles = weights_.allocate(matrix_bytes(tensor, use));
    workspace_.pool.for_ranges(static_cast<int>(num_tiles(tensor)), [&](int begin, int end, int /*thread*/) {
      cpu::pack_tiles(tensor, widen, begin, end, tiles.get() + begin * cpu::tile_bytes(tensor, widen));
    });
    return {tensor, std::move(tiles), widen};
  }

  std::unique_ptr<Program> compile(const Step& step, std::vector<Operation> operations) override {
    auto program = std::make_unique<CpuProgram>(workspace_, step, std::move(operations));
    const size_t scratch_bytes = program->run_in(nullptr);
    if (scratch_bytes > workspace_.scratch_bytes) {
      workspace_.scratch = map_huge_pages(scratch_bytes);
      workspace_.scratch_bytes = scratch_bytes;
    }
    return program;
  }

 private:
  static bool is_packed(Use use) { return use != Use::kLookup && use != Use::kMapped; }
  static size_t num_tiles(const TensorView& tensor) { return ceil_div(tensor.rows, cpu::kTileRows) * tensor.count; }

  std::string_view instruction_set_;
  HugePageArena weights_;
  Workspace workspace_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(int num_threads) {
  if (num_threads < 0 || num_threads > kMaxThreads) {
    fail("the number of threads must be from 1 to {}, not {}", kMaxThreads, num_threads);
  }
  return std::make_unique<CpuBackend>(num_threads > 0 ? num_threads : std::min(usable_cores(), kMaxThreads));
}

}  // namespace basalt
