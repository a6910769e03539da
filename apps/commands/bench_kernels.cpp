#include <algorithm>

#include "backends/backends.h"
#include "base/fail.h"
#include "base/timing.h"
#include "bench/gpu.h"
#include "bench/kernel_names.h"
#include "bench/limit.h"
#include "bench/random_operands.h"
#include "bench/report.h"
#include "bench/tuner.h"
#include "commands.h"
#include "console.h"
#include "options.h"

namespace basalt::app {
namespace {

constexpr size_t kMaxCopies = 256;

struct Arguments {
  std::vector<std::string> only;
  bool list = false;
  bool plan = false;
  bool tune = false;
  bool json = false;
  DeviceOptions device;
};

class KernelBench {
 public:
  KernelBench(const Arguments& arguments, bool on_gpu)
      : arguments_(arguments),
        on_gpu_(on_gpu),
        backend_(on_gpu                                            ? make_cuda_backend()
                 : arguments.device.device() == Device::kReference ? make_reference_backend()
                                                                   : make_cpu_backend(arguments.device.num_threads)),
        operands_(*backend_),
        position_(backend_->allocate(sizeof(int32_t))),
        limit_(on_gpu, arguments.device.num_threads) {
    if (arguments.tune && backend_->knobs().empty()) fail("{} has nothing to tune", device());
  }

  std::string device() const { return backend_->description(); }
  const Limit& limit() const { return limit_; }

  Row measure(const Kernel& kernel) { return kernel.expands ? measure_expansion(kernel) : measure_product(kernel); }

 private:
  Row measure_expansion(const Kernel& kernel) {
    const Kernel::Weights& weights = kernel.weights;
    const size_t in_bytes = TensorView{weights.type, weights.columns, weights.rows}.size_bytes();
    const size_t out_bytes = TensorView{Type::kF16, weights.columns, weights.rows}.size_bytes();
    const size_t num_copies = std::min(ceil_div(kUncachedBytes, in_bytes), kMaxCopies);
    const auto [seconds, hash] = time_expansion(weights, operands_.random_blocks(weights.type, in_bytes), num_copies,
                                                std::min(ceil_div(kUncachedBytes, out_bytes), num_copies));
    return {kernel.name(), seconds, limit_.compare(static_cast<double>(in_bytes + out_bytes), seconds), hash};
  }

  Row measure_product(const Kernel& kernel) {
    const Workload workload = operands_.prepare(kernel, rotation_bytes(kernel), kMaxCopies);
    const auto row_of = [&](const std::string& name, const Trial& trial) -> Row {
      const Figure arithmetic = {"tflop_per_s", "TFLOP/s", kernel.num_flops() / trial.seconds / 1e12};
      return {name, trial.seconds,
              kernel.phase == Phase::kPrompt ? std::vector{arithmetic}
                                             : limit_.compare(workload.bytes_per_operation, trial.seconds),
              trial.hash, trial.plan};
    };
    const Trial defaults = run(kernel, workload);
    Row row = row_of(kernel.name(), defaults);
    if (!arguments_.tune) return row;

    std::vector<Knob> knobs = backend_->knobs();
    std::erase_if(knobs, [&](const Knob& knob) { return knob.phase != kernel.phase; });
    try {
      const Tuned best = tune(knobs, defaults, [&] { return run(kernel, workload); });
      row.details.push_back(row_of(best.setting, best.trial));
    } catch (const Error& error) {
      fail("{}: {}", row.name, error.what());
    }
    return row;
  }

  Trial run(const Kernel& kernel, const Workload& workload) {
    const Step step = {kernel.num_tokens, kernel.phase, reinterpret_cast<const int32_t*>(position_.get())};
    const auto program = backend_->compile(step, workload.operations);
    const double seconds = time_calls([&] { program->run(); }, [&] { wait(); });
    return {seconds / static_cast<double>(workload.operations.size()), operands_.take_output_hash(kernel),
            arguments_.plan || arguments_.tune ? program->plan() : ""};
  }

  // A CPU takes so long over a prompt that the cache is of no help, and one matrix or layer is enough.
  size_t rotation_bytes(const Kernel& kernel) const {
    return on_gpu_ ? kUncachedBytes : kernel.phase == Phase::kDecode ? kUncachedBytes / 2 : 1;
  }

  void wait() const {
    std::byte byte{};
    backend_->read(position_.get(), {&byte, 1});
  }

  const Arguments& arguments_;
  bool on_gpu_;
  std::unique_ptr<Backend> backend_;
  RandomOperands operands_;
  Buffer position_;
  Limit limit_;
};

void bench_kernels(const Arguments& arguments) {
  const Device device = arguments.device.device();
  const bool on_gpu = device == Device::kCuda || (device == Device::kAuto && cuda_available());
  const std::vector<Kernel> kernels = select_kernels(arguments.only, on_gpu);
  if (arguments.list) {
    for (const Kernel& kernel : kernels) print(kernel.name() + "\n");
    return;
  }
  KernelBench bench(arguments, on_gpu);
  Report report(arguments.json, bench.device(), {bench.limit().figure()});
  for (const Kernel& kernel : kernels) report.add(bench.measure(kernel));
  report.finish();
}

}  // namespace

void add_bench_kernels(Command parent) {
  const Command command = parent.add_command("kernels", "Time matrix products and expert layers on random weights",
                                             "  basalt bench kernels --only matvec/Q4_K experts/\n"
                                             "  basalt bench kernels --only matvec/IQ2_S/4096x1024/t3\n"
                                             "  basalt bench kernels --only experts/Q4_K+Q6_K/8of128/2048x768/t512");
  Arguments& arguments = command.runs(bench_kernels);
  command.option("--only", "NAME...", arguments.only, "Prefixes of the listed rows, or whole names of any shape");
  command.flag("--list", arguments.list, "Print the names of the rows, and time nothing");
  command.flag("--plan", arguments.plan, "Show the launches that the back end chose");
  command.flag("--tune", arguments.tune, "Also search the back end's settings for the fastest");
  command.flag("--json", arguments.json, "Print JSON instead of a table");
  arguments.device.declare(command);
}

}  // namespace basalt::app
