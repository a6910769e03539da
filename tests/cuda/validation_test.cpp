// What the public kernels refuse. It needs no GPU: the addresses are never read.

#include "backends/cuda/validation.h"

#include <gmock/gmock.h>

#include <array>
#include <functional>

namespace basalt::kernels {
namespace {

using enum Type;
using testing::StrEq;
using testing::ThrowsMessage;

alignas(256) std::array<float, 1 << 16> arena;

float* at(size_t index) { return &arena.at(index); }
Matrix matrix(Type type, int columns, int rows, int count = 1) { return {{type, columns, rows, count}, at(0)}; }
Mlp mlp(int count) {
  return {matrix(kQ4_K, 256, 64, count), matrix(kIQ3_S, 256, 64, count), matrix(kQ2_0, 64, 256, count)};
}
Routes routes() { return {2, reinterpret_cast<int32_t*>(at(0)), at(64)}; }

// Each fault is one change to a valid call, and its message.
template <class Call>
void expect_refusals(const Call& valid, const std::vector<std::pair<void (*)(Call&), const char*>>& faults) {
  EXPECT_NO_THROW(validate(valid));
  for (const auto& [spoil, message] : faults) {
    Call call = valid;
    spoil(call);
    EXPECT_THAT(std::function<void()>([&] { validate(call); }), ThrowsMessage<Error>(StrEq(message)));
  }
}

TEST(Validation, Product) {
  // The three arrays touch.
  const Product valid = {{4}, {at(0)}, {{matrix(kQ4_K, 256, 5), {at(1024)}}, {matrix(kF16, 256, 1), {at(1044)}}}};
  expect_refusals<Product>(
      valid,
      {
          {[](Product& p) { p.tokens.count = 0; }, "a window needs 1 to 64 tokens, not 0"},
          {[](Product& p) { p.tokens.count = 65; }, "a window needs 1 to 64 tokens, not 65"},
          {[](Product& p) { p.tokens = {65537, Tokens::Kind::kPrompt}; },
           "a prompt needs 1 to 65536 tokens, not 65537"},
          {[](Product& p) { p.input.values = nullptr; }, "the input needs device memory, not a null pointer"},
          {[](Product& p) { p.input.values = at(1); },
           "the input needs an address that is a multiple of 16, not 4 bytes past one"},
          {[](Product& p) { p.input.gains = at(2); },
           "the array of gains needs an address that is a multiple of 16, not 8 bytes past one"},
          {[](Product& p) { p.input = {at(0), at(0), -1}; }, "the norm needs a finite epsilon of 0 or more, not -1"},
          {[](Product& p) { p.targets.clear(); }, "a product needs 1 to 6 matrices, not 0"},
          {[](Product& p) { p.targets.resize(7); }, "a product needs 1 to 6 matrices, not 7"},
          {[](Product& p) { p.targets[0].matrix.shape.type = Type{9}; },
           "matrix 0 needs a format that basalt/type.h lists, not number 9"},
          {[](Product& p) { p.targets[0].matrix.shape.columns = 640; },
           "matrix 0 needs a multiple of 256 columns in Q4_K, not 640"},
          {[](Product& p) { p.targets[1].matrix.shape.columns = 48; },
           "matrix 1 needs a multiple of 32 columns in F16, not 48"},
          {[](Product& p) { p.targets[0].matrix.shape.columns = -256; },
           "matrix 0 needs 1 to 1048576 columns, not -256"},
          {[](Product& p) { p.targets[0].matrix.shape.rows = 0; }, "matrix 0 needs 1 to 1048576 rows, not 0"},
          {[](Product& p) { p.targets[1].matrix.shape.columns = 512; },
           "matrix 1 needs columns x rows x count of 256 x 1 x 1, not 512 x 1 x 1"},
          {[](Product& p) { p.targets[0].matrix.shape.count = 2; },
           "matrix 0 needs columns x rows x count of 256 x 5 x 1, not 256 x 5 x 2"},
          {[](Product& p) { p.targets[1].matrix.packed = at(4); },
           "matrix 1 needs an address that is a multiple of 256, not 16 bytes past one"},
          {[](Product& p) { p.targets[1].output = {}; }, "output 1 needs device memory, not a null pointer"},
          {[](Product& p) { p.targets[0].output = {at(1020)}; },
           "output 0 needs memory of its own, but overlaps the input or another output"},
          {[](Product& p) { p.targets[1].output = {at(1040)}; },
           "output 1 needs memory of its own, but overlaps the input or another output"},
      });
}

TEST(Validation, Routing) {
  expect_refusals<Routing>(
      {100, at(0), 512, routes()},
      {
          {[](Routing& r) { r.num_tokens = 0; }, "routing needs 1 to 65536 tokens, not 0"},
          {[](Routing& r) { r.logits = nullptr; }, "the array of logits needs device memory, not a null pointer"},
          {[](Routing& r) { r.num_experts = 1025; }, "routing needs 1 to 1024 experts, not 1025"},
          {[](Routing& r) { r.routes.per_token = 17; }, "a token needs 1 to 16 routes, not 17"},
          {[](Routing& r) { r.routes.experts = nullptr; },
           "the array of routes' experts needs device memory, not a null pointer"},
          {[](Routing& r) { r.routes.weights = nullptr; },
           "the array of routes' weights needs device memory, not a null pointer"},
      });
}

TEST(Validation, ExpertLayer) {
  using Layer = ExpertLayer;
  expect_refusals<Layer>(
      {{4}, {at(0)}, mlp(5), at(0), routes(), mlp(1), at(0), {at(0)}},
      {
          {[](Layer& l) { l.experts = l.shared = {}; }, "an expert layer needs routed experts, a shared one, or both"},
          {[](Layer& l) { l.experts.reset(); }, "logits need routed experts to choose from"},
          {[](Layer& l) { l.shared.reset(); }, "a shared gate needs a shared expert"},
          {[](Layer& l) { l.experts = mlp(1025); },
           "the experts' gate matrix needs 1 to 1024 matrices in its stack, not 1025"},
          {[](Layer& l) { l.experts->up.shape.count = 4; },
           "the experts' up matrix needs columns x rows x count of 256 x 64 x 5, not 256 x 64 x 4"},
          {[](Layer& l) { l.experts->down = l.experts->up; },
           "the experts' down matrix needs columns x rows x count of 64 x 256 x 5, not 256 x 64 x 5"},
          {[](Layer& l) { l.shared->gate.shape.columns = 512; },
           "the shared expert's gate matrix needs columns x rows x count of 256 x 64 x 1, not 512 x 64 x 1"},
          {[](Layer& l) { l.routes.per_token = 6; }, "a token needs 1 to 5 routes, not 6"},
          {[](Layer& l) { l.output = {}; }, "the output needs device memory, not a null pointer"},
          {[](Layer& l) { l.output = {at(1020)}; },
           "the output needs the input's memory or its own, but overlaps a part of the input"},
      });
}

TEST(Validation, Memory) {
  const auto use = [](Memory memory) {
    return std::function<void()>([=] { validate_memory("scratch", memory, 512); });
  };
  EXPECT_NO_THROW(validate_memory("scratch", {}, 0));
  EXPECT_NO_THROW(use({at(0), 512})());
  EXPECT_THAT(use({at(0), 511}), ThrowsMessage<Error>(StrEq("scratch needs 512 bytes, not 511")));
  EXPECT_THAT(use({nullptr, 512}), ThrowsMessage<Error>(StrEq("scratch needs device memory, not a null pointer")));
  EXPECT_THAT(use({at(32), 512}), ThrowsMessage<Error>(testing::HasSubstr("a multiple of 256, not 128 bytes past")));
}

}  // namespace
}  // namespace basalt::kernels
