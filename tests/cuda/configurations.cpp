// The parity suites again: without Hopper's instructions, and with the knobs turned.

#include "backends/backends.h"
#include "backends/cuda/backend.h"
#include "ops/parity.h"

namespace basalt::parity {
namespace {

// Every knob at its choice number `turn`, so that a few back ends try every choice.
Device turned(size_t turn) {
  const auto make = [turn]() -> std::unique_ptr<Backend> {
    if (!cuda_available()) return nullptr;
    std::unique_ptr<Backend> backend = make_cuda_backend();
    for (const Knob& knob : backend->knobs())
      *knob.value = knob.choices[knob.choices.size() - 1 - turn % knob.choices.size()];
    return backend;
  };
  return {str("turn{}", turn), make, true};
}

Device portable() {
  return {"portable", [] { return cuda_available() ? cuda::make_portable_backend() : nullptr; }, true};
}

}  // namespace

INSTANTIATE_TEST_SUITE_P(, Parity, testing::Values(portable(), turned(0), turned(1), turned(2)),
                         testing::PrintToStringParamName());

}  // namespace basalt::parity
