#include "backends/backends.h"
#include "backends/host/host_backend.h"

namespace basalt {
namespace {

class ReferenceProgram final : public Program {
 public:
  ReferenceProgram(const Step& step, std::vector<Operation> operations)
      : step_(step), operations_(std::move(operations)) {}

  void run() override {
    for (const Operation& operation : operations_) {
      std::visit([&](const auto& op) { run_reference(step_, op); }, operation);
    }
  }

 private:
  Step step_;
  std::vector<Operation> operations_;
};

// Reads weights where they lie in the file.
class ReferenceBackend final : public HostBackend {
 public:
  std::string description() const override { return "reference, float32"; }
  size_t matrix_bytes(const TensorView& /*tensor*/, Use /*use*/) const override { return 0; }
  size_t cache_bytes(Type /*type*/, size_t count) const override { return count * sizeof(float); }
  Matrix load(const TensorView& tensor, Use /*use*/) override { return {tensor, nullptr}; }

  std::unique_ptr<Program> compile(const Step& step, std::vector<Operation> operations) override {
    return std::make_unique<ReferenceProgram>(step, std::move(operations));
  }
};

}  // namespace

std::unique_ptr<Backend> make_reference_backend() { return std::make_unique<ReferenceBackend>(); }

}  // namespace basalt
