#include "backends/backends.h"
#include "ops/parity.h"

namespace basalt::parity {

INSTANTIATE_TEST_SUITE_P(, Parity,
                         testing::Values(Device{"cpu", [] { return make_cpu_backend(2); }},
                                         Device{"cuda", [] { return cuda_available() ? make_cuda_backend() : nullptr; },
                                                true}),
                         testing::PrintToStringParamName());

}  // namespace basalt::parity
