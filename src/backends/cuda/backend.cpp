#include "backends/cuda/backend.h"

#include "backends/backends.h"
#include "backends/cuda/memory.h"
#include "backends/cuda/operations.h"
#include "backends/cuda/packed.h"
#include "base/fail.h"

namespace basalt {
namespace cuda {
namespace {

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return Stream(stream);
}

std::vector<Knob> knobs_of(Tuning& tuning) {
  return {
      {"shared_skew_kib", Phase::kDecode, {0, 4, 40}, &tuning.shared_skew_kib},
      {"fused_input_size", Phase::kDecode, {0, 8192, 32768}, &tuning.fused_input_size},
      {"spread", Phase::kDecode, {0, 1, 2, 5}, &tuning.spread},
      {"prefetch_kib", Phase::kDecode, {11, 24, 128}, &tuning.prefetch_kib},
      {"routed_kib", Phase::kDecode, {24, 36, 128}, &tuning.routed_kib},
      {"prompt_tokens", Phase::kPrompt, {0, 32, 128, 256}, &tuning.prompt_tokens},
      {"prompt_warps", Phase::kPrompt, {0, 16, 8}, &tuning.prompt_warps},
      {"prompt_cluster", Phase::kPrompt, {0, 1, 2}, &tuning.prompt_cluster},
  };
}

// Launches its kernels anew on each run, which suits a prompt: it seldom repeats, and its kernels outlast the launches.
class LaunchedProgram final : public Program {
 public:
  LaunchedProgram(Queue queue, Buffer scratch, const Step& step, std::vector<Operation> operations)
      : queue_(std::move(queue)), scratch_(std::move(scratch)), step_(step), operations_(std::move(operations)) {}

  void run() override { enqueue(queue_, step_, operations_); }

  std::string plan() const override {
    Queue rehearsal = Queue::rehearsal(queue_.device(), queue_.tuning());
    enqueue(rehearsal, step_, std::span(operations_).first(operations_.empty() ? 0 : 1));
    std::string text;
    for (const Grid& grid : rehearsal.rehearsed_grids()) {
      text += str("{}{} x {} threads, {} KiB", text.empty() ? "" : "; ", grid.blocks.x * grid.blocks.y * grid.blocks.z,
                  grid.threads, ceil_div(grid.shared_bytes, 1024));
    }
    return text;
  }

 private:
  Queue queue_;
  Buffer scratch_;
  Step step_;
  std::vector<Operation> operations_;
};

// Another program's launches, as one graph.
class GraphProgram final : public Program {
 public:
  GraphProgram(cudaStream_t stream, std::unique_ptr<Program> launches)
      : stream_(stream), launches_(std::move(launches)) {
    const auto end_capture = [&] {
      cudaGraph_t graph = nullptr;
      const cudaError_t status = cudaStreamEndCapture(stream, &graph);
      return std::pair(status, Owned<cudaGraph_t, cudaGraphDestroy>(graph));
    };
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "record a graph");
    try {
      launches_->run();
    } catch (...) {
      end_capture();
      throw;
    }
    const auto [status, graph] = end_capture();
    check(status, "record a graph");
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph.get()), "build a graph");
    executable_.reset(executable);
  }

  void run() override { check(cudaGraphLaunch(executable_.get(), stream_), "launch a graph"); }
  std::string plan() const override { return launches_->plan(); }

 private:
  cudaStream_t stream_;
  std::unique_ptr<Program> launches_;  // Holds the scratch memory.
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable_;
};

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(bool portable) : device_(portable), stream_(make_stream()), uploader_(stream_.get()) {}

  std::string description() const override { return device_.name(); }

  std::vector<Knob> knobs() override { return knobs_of(tuning_); }

  size_t available_bytes() const override {
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    check(cudaMemGetInfo(&free_bytes, &total_bytes), "measure free memory");
    return free_bytes;
  }

  size_t matrix_bytes(const TensorView& tensor, Use /*use*/) const override { return packed_bytes(tensor); }

  Matrix load(const TensorView& tensor, Use /*use*/) override {
    Matrix matrix{tensor, allocator_.allocate(packed_bytes(tensor))};
    Queue packing = queue();
    uploader_.pack(packing, tensor, matrix.packed.get());
    return matrix;
  }

  Buffer allocate(size_t size_bytes) override {
    Buffer memory = allocator_.allocate(size_bytes);
    zero(memory.get(), size_bytes);
    return memory;
  }

  void zero(void* memory, size_t size_bytes) override {
    check(cudaMemsetAsync(memory, 0, size_bytes, stream_.get()), "clear memory");
  }

  // A copy from memory that is not pinned has read its source when the call returns.
  void write(void* memory, std::span<const std::byte> from) override {
    check(cudaMemcpyAsync(memory, from.data(), from.size(), cudaMemcpyHostToDevice, stream_.get()), "copy to the GPU");
  }

  void copy(void* memory, const void* from, size_t size_bytes) override {
    check(cudaMemcpyAsync(memory, from, size_bytes, cudaMemcpyDeviceToDevice, stream_.get()), "copy memory");
  }

  void read(const void* memory, std::span<std::byte> to) override {
    check(cudaMemcpyAsync(to.data(), memory, to.size(), cudaMemcpyDeviceToHost, stream_.get()), "finish its work");
    wait();
  }

  void wait() override { check(cudaStreamSynchronize(stream_.get()), "finish its work"); }

  Buffer allocate_mailbox(size_t size_bytes) override {
    void* memory = nullptr;
    check(cudaMallocHost(&memory, size_bytes), "pin host memory");
    return {static_cast<std::byte*>(memory), cudaFreeHost};
  }

  // It spins, as the runtime's own waits do. Now and then it asks whether the GPU has failed.
  int32_t await_mail(const int32_t* word) override {
    constexpr int kReadsPerQuery = 1 << 22;
    const volatile int32_t* mail = word;
    for (cudaError_t status = cudaErrorNotReady;; status = cudaStreamQuery(stream_.get())) {
      for (int i = 0; i < kReadsPerQuery; ++i) {
        if (const int32_t value = *mail; value != kNoMail) return value;
      }
      if (status == cudaErrorNotReady) continue;
      check(status, "finish its work");
      fail("the GPU finished a step without its result");
    }
  }

  std::unique_ptr<Program> compile(const Step& step, std::vector<Operation> operations) override {
    Queue rehearsal = Queue::rehearsal(device_, tuning_);
    enqueue(rehearsal, step, operations);
    if (rehearsal.peak_scratch_bytes() > scratch_bytes_) {
      scratch_bytes_ = 0;
      scratch_.reset();  // Earlier programs keep theirs.
      scratch_ = allocate_device(rehearsal.peak_scratch_bytes());
      scratch_bytes_ = rehearsal.peak_scratch_bytes();
    }
    auto launches = std::make_unique<LaunchedProgram>(queue(), scratch_, step, std::move(operations));
    if (step.phase == Phase::kPrompt) return launches;
    return std::make_unique<GraphProgram>(stream_.get(), std::move(launches));
  }

 private:
  Queue queue() const { return {device_, tuning_, stream_.get(), scratch_.get()}; }

  Tuning tuning_;
  Device device_;
  Stream stream_;
  Allocator allocator_;
  Uploader uploader_;
  Buffer scratch_;
  size_t scratch_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Backend> make_portable_backend() { return std::make_unique<CudaBackend>(true); }

}  // namespace cuda

bool cuda_available() {
  try {
    cuda::kernel_features();
    return true;
  } catch (const Error&) {
    return false;
  }
}

std::unique_ptr<Backend> make_cuda_backend() { return std::make_unique<cuda::CudaBackend>(false); }

}  // namespace basalt
