#include <algorithm>
#include <cstring>
#include <thread>

#include "backends/backends.h"
#include "base/fail.h"
#include "bench/kernel_names.h"
#include "bench/random_operands.h"
#include "bench/report.h"
#include "commands.h"
#include "console.h"
#include "options.h"

namespace basalt::app {
namespace {

constexpr size_t kRotationBytes = 1'000'000'000;  // More than any cache holds.
constexpr size_t kMaxCopies = 256;

// A sample is long enough to hide the launch and the final read. Slow kernels get the fewest.
constexpr double kSampleSeconds = 0.003;
constexpr double kRowSeconds = 0.1;
constexpr size_t kFewestSamples = 3;
constexpr size_t kMostSamples = 9;

struct Arguments {
  std::vector<std::string> only;
  bool list = false;
  bool json = false;
  DeviceOptions device;
};

// The median time of `start`, after a call to warm up. `wait` returns when the work of all calls is done.
double time_calls(const std::function<void()>& start, const std::function<void()>& wait) {
  const auto sample = [&](int calls) {
    const Stopwatch stopwatch;
    for (int call = 0; call < calls; ++call) start();
    wait();
    return stopwatch.seconds() / calls;
  };
  sample(1);
  const Stopwatch total;
  std::vector<double> samples = {sample(1)};
  const int calls = 1 + static_cast<int>(kSampleSeconds / samples[0]);
  if (calls > 1) samples.clear();
  while (samples.size() < (total.seconds() < kRowSeconds ? kMostSamples : kFewestSamples))
    samples.push_back(sample(calls));
  return median(samples);
}

// Reads a byte of every cache line. One core needs several streams to keep the memory busy.
void touch_lines(std::span<const std::byte> memory) {
  constexpr size_t kLineBytes = 64;
  constexpr size_t kStreams = 8;
  const volatile std::byte* bytes = memory.data();
  const size_t stream_bytes = memory.size() / kStreams;
  for (size_t offset = 0; offset < stream_bytes; offset += kLineBytes) {
    for (size_t stream = 0; stream < kStreams; ++stream) static_cast<void>(bytes[stream * stream_bytes + offset]);
  }
}

void scan(const std::byte* memory, size_t size, size_t num_threads) {
  std::vector<std::jthread> threads(num_threads);
  const size_t share = size / num_threads;
  for (size_t i = 0; i < num_threads; ++i) threads[i] = std::jthread(touch_lines, std::span(memory + i * share, share));
}

class KernelBench {
 public:
  KernelBench(const DeviceOptions& options, bool on_gpu)
      : on_gpu_(on_gpu),
        num_threads_(options.num_threads > 0 ? options.num_threads : std::thread::hardware_concurrency()),
        backend_(on_gpu                                   ? make_cuda_backend()
                 : options.device() == Device::kReference ? make_reference_backend()
                                                          : make_cpu_backend(options.num_threads)),
        operands_(*backend_),
        position_(backend_->allocate(sizeof(int32_t))),
        limit_bytes_per_second_(measure_limit()) {}

  std::string device() const { return backend_->description(); }
  double limit_bytes_per_second() const { return limit_bytes_per_second_; }

  Row measure(const Kernel& kernel) {
    const Workload workload = operands_.prepare(kernel, rotation_bytes(kernel), kMaxCopies);
    const Step step = {kernel.num_tokens, kernel.phase, reinterpret_cast<const int32_t*>(position_.get())};
    const auto program = backend_->compile(step, workload.operations);
    const double seconds =
        time_calls([&] { program->run(); }, [&] { wait(); }) / static_cast<double>(workload.operations.size());

    Row row = {kernel.name(), seconds, {}, operands_.hash_output(kernel)};
    if (kernel.phase == Phase::kPrompt) {
      row.figures = {{"tflop_per_s", "TFLOP/s", kernel.num_flops() / seconds / 1e12}};
    } else {
      const double rate = workload.bytes_per_operation / seconds;
      row.figures = {{"gb_per_s", "GB/s", rate / 1e9},
                     {"percent_of_limit", "% of the limit", 100 * rate / limit_bytes_per_second_}};
    }
    return row;
  }

 private:
  // A CPU takes so long over a prompt that the cache is of no help, and one matrix or layer is enough.
  size_t rotation_bytes(const Kernel& kernel) const {
    return on_gpu_ ? kRotationBytes : kernel.phase == Phase::kDecode ? kRotationBytes / 2 : 1;
  }

  void wait() const {
    std::byte byte{};
    backend_->read(position_.get(), {&byte, 1});
  }

  // The memory's speed with no arithmetic and none of the kernels under test: a GPU's fill, or the CPU's plain read.
  double measure_limit() const {
    const Buffer memory = backend_->allocate(kRotationBytes);
    if (on_gpu_)
      return kRotationBytes / time_calls([&] { backend_->zero(memory.get(), kRotationBytes); }, [&] { wait(); });
    std::memset(memory.get(), 1, kRotationBytes);
    return kRotationBytes / time_calls([&] { scan(memory.get(), kRotationBytes, num_threads_); }, [] {});
  }

  bool on_gpu_;
  size_t num_threads_;
  std::unique_ptr<Backend> backend_;
  RandomOperands operands_;
  Buffer position_;
  double limit_bytes_per_second_;
};

void bench_kernels(const Arguments& arguments) {
  const Device device = arguments.device.device();
  const bool on_gpu = device == Device::kCuda || (device == Device::kAuto && cuda_available());
  const std::vector<Kernel> kernels = select_kernels(arguments.only, on_gpu);
  if (arguments.list) {
    for (const Kernel& kernel : kernels) print(kernel.name() + "\n");
    return;
  }
  KernelBench bench(arguments.device, on_gpu);
  Report report(arguments.json, bench.device(),
                {{"limit_gb_per_s", "GB/s of memory bandwidth", bench.limit_bytes_per_second() / 1e9}});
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
  command.flag("--json", arguments.json, "Print JSON instead of a table");
  arguments.device.declare(command);
}

}  // namespace basalt::app
