// Embed, Project, Route, FeedForward and MixStreams.

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "ops/parity.h"

namespace basalt::parity {
namespace {

using enum Type;

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr int kPeriod = 7;  // Prime, so that no tile of tokens repeats another.

std::string_view name_of(Type type) { return type_info(type).name; }
bool is_quantized(Type type) { return type_info(type).block_size > 1; }
int unit_of(Type type) { return std::max(32, type_info(type).block_size); }

// Twice the error of rounding uniform numbers to 8 bits, or both factors to 11.
double tolerance_of(Type type) { return is_quantized(type) ? 8e-3 : 6e-4; }

// The ways of an Output, and the output in the input's memory.
enum class Into : uint8_t { kStore, kAdd, kStreams, kInput, kAddToInput };

Output make_output(Rig& rig, Into into, Result result) {
  if (into == Into::kStore) return {rig.output(result)};
  if (into == Into::kAdd) return {rig.output(result, rig.random_rows(result.width, 0.1F)), Output::Mode::kAdd};
  constexpr int kStreams = 3;
  result.width *= kStreams;
  return {rig.output(result, rig.random_rows(result.width, 0.1F)), Output::Mode::kAdd, kStreams,
          rig.input(rig.random(static_cast<size_t>(rig.num_rows()) * kStreams, 0.2F, 1))};
}

// Changes the rows of an input, given their width.
using Edit = void (*)(std::vector<float>&, size_t);

void leave_alone(std::vector<float>& /*rows*/, size_t /*width*/) {}

// Beyond half precision: a sum of 32 values, and a single value. A token of zeros follows.
void add_large_values(std::vector<float>& rows, size_t width) {
  std::fill_n(&rows[32], 32, 5000.0F);
  rows[width + 77] = 100000;
  std::fill_n(&rows[2 * width], width, 0.0F);
}

void add_extreme_values(std::vector<float>& rows, size_t width) {
  add_large_values(rows, width);
  for (size_t i = 0; i < width; ++i) {
    rows[3 * width + i] *= 1e25F;
    rows[4 * width + i] *= 1e-20F;
  }
}

void add_nan(std::vector<float>& rows, size_t width) { rows[width + 45] = kNaN; }

std::vector<float> edited_rows(Rig& rig, int width, Edit edit) {
  std::vector<float> rows = rig.random_rows(width);
  edit(rows, width);
  return rows;
}

struct Projection {
  Type type;
  int rows;
  Into into = Into::kStore;
};

Rig::Problem project(int columns, const std::vector<Projection>& projections, bool norm = false,
                     Edit edit = leave_alone) {
  return [=](Rig& rig) -> std::vector<Operation> {
    Project op = {{rig.input(edited_rows(rig, columns, edit)), norm ? rig.norm(columns, 3) : Norm{}}, {}};
    for (const auto& [type, rows, into] : projections) {
      const Result result = {str("y{}", op.targets.size()), rows, tolerance_of(type) * (norm ? 1.5 : 1)};
      op.targets.push_back({rig.matrix(type, columns, rows), make_output(rig, into, result)});
    }
    return {op};
  };
}

Case product_case(Type type, int columns, int rows, int num_tokens, int num_distinct = kPeriod) {
  return {str("{} {}x{}", name_of(type), columns, rows), num_tokens, num_distinct, 0, is_quantized(type)};
}

TEST_P(Parity, Embed) {
  for (const TypeInfo& info : all_types()) {
    for (const auto use : {Backend::Use::kLookup, Backend::Use::kProduct}) {
      const bool lookup = use == Backend::Use::kLookup;
      const int width = lookup ? 5 * unit_of(info.type) : 2560;
      const int num_streams = info.block_bytes % 3 + 1;
      check({str("{} for {}", info.name, lookup ? "lookup" : "products"), lookup ? 70 : 9}, [&](Rig& rig) {
        constexpr int kRows = 75;
        std::vector<int32_t> tokens = {kRows - 1, 0};
        while (std::ssize(tokens) < rig.num_rows()) tokens.push_back(rig.draw(kRows));
        return std::vector<Operation>{Embed{rig.matrix(info.type, width, kRows, 1, 1, use), rig.input(tokens),
                                            num_streams, rig.output({"out", num_streams * width})}};
      });
    }
  }
}

TEST_P(Parity, ProjectEveryType) {
  for (const TypeInfo& info : all_types()) {
    check(product_case(info.type, 2560, 100, 300), project(2560, {{info.type, 100}}));
  }
}

TEST_P(Parity, ProjectOddShapes) {
  for (const TypeInfo& info : all_types()) {
    const int unit = unit_of(info.type);
    const std::vector<std::pair<int, int>> shapes = {
        {unit, 1}, {round_up(640, unit), 324}, {11 * unit, 37}, {10240, 48}};
    for (const auto& [columns, rows] : shapes) {
      check(product_case(info.type, columns, rows, 66, rows == 1 ? 66 : kPeriod),
            project(columns, {{info.type, rows}}));
    }
  }
}

// The same on every back end and every run.
class Dice {
 public:
  int between(int lowest, int highest) {
    return lowest + static_cast<int>(mix_bits(++num_draws_) % (highest - lowest + 1));
  }
  Type type() { return all_types()[between(0, static_cast<int>(all_types().size()) - 1)].type; }

 private:
  uint64_t num_draws_ = 0;
};

TEST_P(Parity, ProjectSeededShapes) {
  Dice dice;
  for (int i = 0; i < 24; ++i) {
    const Type type = dice.type();
    const int columns = unit_of(type) * dice.between(1, 3000 / unit_of(type));
    const int rows = dice.between(10, 300);
    check(product_case(type, columns, rows, dice.between(kPeriod, 200)), project(columns, {{type, rows}}));
  }
}

TEST_P(Parity, ProjectLarge) {
  for (const Type type : {kQ4_K, kIQ3_S, kBF16})
    check(product_case(type, 2560, 6144, 9, 2), project(2560, {{type, 6144}}));
  check(product_case(kQ6_K, 256, 70001, 10, 3), project(256, {{kQ6_K, 70001}}));
  check(product_case(kQ8_0, 576, 1536, 300), project(576, {{kQ8_0, 1536}}));
  check(product_case(kQ5_K, 512, 48, 2100), project(512, {{kQ5_K, 48}}));
  check(product_case(kQ2_K, 17408, 40, 70), project(17408, {{kQ2_K, 40}}));
}

TEST_P(Parity, ProjectMixedFormats) {
  std::vector<Projection> projections;
  for (size_t i = 0; i < all_types().size() + 1; ++i) {
    const auto index = static_cast<int>(i);
    projections.push_back({all_types()[i * 5 % all_types().size()].type, 33 + 9 * index, static_cast<Into>(index % 3)});
    if (projections.size() < Project::kMaxProjections) continue;
    for (const bool norm : {false, true}) {
      check({str("six from {}{}", name_of(projections[0].type), norm ? " with norm" : ""), 170, kPeriod},
            project(768, projections, norm));
    }
    projections.clear();
  }
  check({"quantized", 70, kPeriod, 0, true},
        project(2560, {{kQ4_K, 130, Into::kStreams}, {kIQ3_S, 48, Into::kAdd}, {kQ8_0, 1}, {kQ2_0, 64}}));
  check({"long rows", 70, kPeriod}, project(4352, {{kQ5_K, 37, Into::kStreams}, {kQ4_0, 20, Into::kAdd}, {kF16, 522}}));
  check({"floats with norm", 70, kPeriod}, project(2560, {{kF32, 512}, {kBF16, 1}, {kF16, 48, Into::kAdd}}, true));
}

TEST_P(Parity, ProjectExtremeValues) {
  for (const TypeInfo& info : all_types()) {
    check(product_case(info.type, 512, 70, 170), project(512, {{info.type, 70}}, false, add_extreme_values));
  }
  check({"with norm", 70, kPeriod}, project(512, {{kQ4_K, 70}, {kF16, 70}}, true, add_large_values));
}

TEST_P(Parity, ProjectNaN) {
  for (const Type type : {kF32, kF16, kBF16, kQ8_0, kQ2_0, kQ4_K, kIQ2_XS}) {
    check(product_case(type, 512, 40, 70), project(512, {{type, 40}}, false, add_nan));
  }
  check({"with norm", 70, kPeriod}, project(512, {{kQ4_K, 40}, {kF16, 40}}, true, add_nan));
}

Rig::Problem route(int num_experts, int per_token, Edit edit) {
  return [=](Rig& rig) -> std::vector<Operation> {
    return {Route{rig.input(edited_rows(rig, num_experts, edit)),
                  num_experts,
                  {per_token, rig.output<int32_t>({"experts", per_token, 0, Result::Kind::kIndices}),
                   rig.output({"weights", per_token, 2e-6})}}};
  };
}

TEST_P(Parity, Route) {
  const Edit make_ties = [](std::vector<float>& rows, size_t width) {
    for (float& logit : rows) logit = std::round(logit);
    for (size_t i = 0; i < width; ++i) {
      rows[i] = i % 3 == 0 ? -0.0F : 0.0F;
      rows[width + i] += 500;
      rows[2 * width + i] -= 500;
    }
  };
  const std::vector<std::pair<int, int>> shapes = {
      {1, 1}, {4, 4}, {7, 2}, {100, 3}, {256, 8}, {512, 10}, {kMaxExperts, kMaxRoutesPerToken}};
  for (const auto& [num_experts, per_token] : shapes) {
    check({str("{} of {}", per_token, num_experts), 170}, route(num_experts, per_token, leave_alone));
    check({str("{} of {} with ties", per_token, num_experts), 70}, route(num_experts, per_token, make_ties));
  }
}

TEST_P(Parity, RouteNotFinite) {
  constexpr int kExperts = 100;
  constexpr int kPerToken = 10;
  const Edit spoil = [](std::vector<float>& rows, size_t width) {
    constexpr float kInfinity = std::numeric_limits<float>::infinity();
    std::fill_n(rows.data(), width, kNaN);
    std::fill_n(&rows[width], width, -kNaN);
    std::fill_n(&rows[2 * width], width, -kInfinity);
    rows[3 * width + 5] = kNaN;
    rows[3 * width + 50] = kInfinity;
  };
  for (const Step step : {decoding(4), prompt(4)}) {
    attempt(step.phase == Phase::kDecode ? "decode" : "prompt", [&]() -> std::string {
      auto experts = Rig(backend(), 4, 4, route(kExperts, kPerToken, spoil)).run({step})[0].words;
      for (size_t token = 0; token < 4; ++token) {
        const auto chosen = std::span(experts).subspan(token * kPerToken, kPerToken);
        std::ranges::sort(chosen);
        if (chosen.back() >= kExperts || std::ranges::adjacent_find(chosen) != chosen.end()) {
          return str("the experts of token {} are not valid and distinct", token);
        }
      }
      return "";
    });
  }
}

struct MlpShape {
  Type gate = kQ8_0;
  Type down = gate;
  int hidden = 0;  // 0 for none.
  Type up = gate;

  bool quantized() const { return is_quantized(gate) && is_quantized(up) && is_quantized(down); }
};

struct Layer {
  int width = 256;
  MlpShape experts = {};
  int num_experts = 5;
  int per_token = 2;
  bool skewed = false;  // Every token takes the last expert, half choose among the last few, and most stay empty.
  MlpShape shared = {};
  bool shared_gate = false;
  bool norm = false;
  Into into = Into::kStore;
  Edit edit = leave_alone;

  Case as_case(const std::string& name, int num_tokens, int num_distinct = kPeriod) const {
    return {name, num_tokens, num_distinct, 0, !norm && experts.quantized() && shared.quantized()};
  }

  Mlp make_mlp(Rig& rig, const MlpShape& shape, int count) const {
    if (shape.hidden == 0) return {};
    return {rig.matrix(shape.gate, width, shape.hidden, count), rig.matrix(shape.up, width, shape.hidden, count),
            rig.matrix(shape.down, shape.hidden, width, count)};
  }

  Routes make_routes(Rig& rig) const {
    std::vector<int32_t> chosen;
    for (int token = 0; token < rig.num_rows(); ++token) {
      for (int taken = 0; taken < per_token;) {
        const int choices = !skewed ? num_experts : taken == 0 ? 1 : token % 2 == 0 ? 2 * per_token : num_experts / 3;
        const int expert = num_experts - 1 - rig.draw(choices);
        if (std::find(chosen.end() - taken, chosen.end(), expert) != chosen.end()) continue;
        chosen.push_back(expert);
        ++taken;
      }
    }
    return {per_token, rig.input(chosen), rig.input(rig.random(chosen.size(), 0.15F, 0.5F))};
  }

  std::vector<Operation> operator()(Rig& rig) const {
    const MlpShape& main = experts.hidden > 0 ? experts : shared;
    const bool all_float =
        !is_quantized(main.gate) && !is_quantized(main.down) && (&main == &shared || shared.hidden == 0);
    const Result result = {"y", width, all_float ? 1.5e-3 : 2e-2};
    const std::vector<float> rows = edited_rows(rig, width, edit);

    FeedForward op;
    if (into == Into::kInput || into == Into::kAddToInput) {
      op.output = {rig.output(result, rows), into == Into::kInput ? Output::Mode::kStore : Output::Mode::kAdd};
      op.input.values = op.output.values;
    } else {
      op.output = make_output(rig, into, result);
      op.input.values = rig.input(rows);
    }
    if (norm) op.input.norm = rig.norm(width, 2);
    op.experts = make_mlp(rig, experts, num_experts);
    if (op.experts) op.routes = make_routes(rig);
    op.shared = make_mlp(rig, shared, 1);
    if (shared_gate) op.shared_gate = rig.input(rig.random_rows(1));
    return {op};
  }
};

TEST_P(Parity, FeedForwardEveryType) {
  for (const TypeInfo& info : all_types()) {
    const Layer routed = {.experts = {info.type, info.type, round_up(96, unit_of(info.type))}};
    check(routed.as_case(str("{} experts", info.name), 70), routed);
    const Layer dense = {.shared = routed.experts};
    check(dense.as_case(str("{} dense", info.name), 24, 3), dense);
  }
}

TEST_P(Parity, FeedForwardMixedFormats) {
  for (const Type gate : {kIQ3_S, kIQ2_XS, kQ6_K, kQ2_0}) {
    for (const Type down : {kQ2_0, kQ8_0, kIQ4_NL}) {
      const Layer layer = {.width = 512, .experts = {gate, down, 320}, .num_experts = 6, .per_token = 3};
      check(layer.as_case(str("{}+{}", name_of(gate), name_of(down)), 24, 5), layer);
    }
  }
  const Layer six = {
      .experts = {kIQ2_S, kQ5_0, 96, kQ4_K}, .shared = {kQ5_K, kQ4_1, 160, kIQ4_XS}, .shared_gate = true};
  check(six.as_case("six formats", 70), six);
  const Layer floats = {.experts = {kQ4_K, kF16, 96}, .shared = {kBF16, kQ8_0, 64, kQ8_0}};
  check(floats.as_case("floats among them", 70), floats);
  for (const int num_tokens : {70, 600}) {
    const Layer alike = {.experts = {kIQ2_S, kQ2_0, 192}, .shared = {kQ6_K, kQ8_0, 192, kIQ1_M}, .shared_gate = true};
    check(alike.as_case("a shared expert of the same width", num_tokens), alike);
  }
}

// With an identity for `down` and one route, the output shows each intermediate value on its own.
TEST_P(Parity, FeedForwardIntermediate) {
  for (const Type gate : {kIQ3_S, kIQ2_XS, kQ6_K, kQ2_0}) {
    const Layer layer = {.experts = {gate, kF32, 256}, .num_experts = 3, .per_token = 1};
    check(layer.as_case(std::string(name_of(gate)), 24), [&](Rig& rig) {
      std::vector<Operation> operations = layer(rig);
      std::get<FeedForward>(operations[0]).experts.down = rig.identities(layer.width, layer.num_experts);
      return operations;
    });
  }
}

TEST_P(Parity, FeedForwardSeededShapes) {
  Dice dice;
  for (int i = 0; i < 12; ++i) {
    Layer layer = {.experts = {dice.type(), dice.type()}, .num_experts = dice.between(4, 12)};
    layer.width = unit_of(layer.experts.gate) * dice.between(1, 800 / unit_of(layer.experts.gate));
    layer.experts.hidden = unit_of(layer.experts.down) * dice.between(1, 300 / unit_of(layer.experts.down));
    layer.per_token = dice.between(1, 4);
    const std::string name = str("{}+{} {} of {} {}x{}", name_of(layer.experts.gate), name_of(layer.experts.down),
                                 layer.per_token, layer.num_experts, layer.width, layer.experts.hidden);
    check(layer.as_case(name, dice.between(kPeriod, 100)), layer);
  }
}

TEST_P(Parity, FeedForwardOptions) {
  for (const Into into : {Into::kStore, Into::kAdd, Into::kStreams, Into::kInput, Into::kAddToInput}) {
    for (const int parts : {1, 2, 3}) {
      for (const bool norm : {false, true}) {
        const Layer layer = {.width = 96,
                             .experts = {kQ4_0, kQ8_0, parts != 2 ? 64 : 0},
                             .shared = {kQ8_0, kQ5_1, parts != 1 ? 288 : 0},
                             .shared_gate = parts != 1 && norm == (into == Into::kAdd),
                             .norm = norm,
                             .into = into};
        check(layer.as_case(str("output {} experts {} shared {} gate {} norm {}", static_cast<int>(into), parts != 2,
                                parts != 1, layer.shared_gate, norm),
                            30),
              layer);
      }
    }
  }
}

TEST_P(Parity, FeedForwardRouting) {
  const std::vector<std::pair<int, int>> shapes = {{1, 1}, {4, 4}, {512, 10}, {kMaxExperts, kMaxRoutesPerToken}};
  for (const auto& [num_experts, per_token] : shapes) {
    for (const bool skewed : {false, true}) {
      if (skewed && num_experts == per_token) continue;
      const Layer layer = {64, {kQ4_0, kQ8_0, 32}, num_experts, per_token, skewed};
      check(layer.as_case(str("{} of {}{}", per_token, num_experts, skewed ? " skewed" : ""), 300, 300), layer);
    }
  }
  const Layer chunk = {256, {kQ4_K, kQ2_0, 64}, 40, 4, true};
  check(chunk.as_case("a long prompt", 2100, 31), chunk);
}

TEST_P(Parity, FeedForwardRealWidths) {
  const Layer flash = {2560, {kIQ3_S, kQ2_0, 640}, 11, 10, false, {kQ6_K, kQ8_0, 640}, true, false, Into::kStreams};
  check(flash.as_case("2560x640", 10, 2), flash);
  const Layer small = {2048, {kQ4_K, kQ5_K, 512}, 10, 8, false, {kQ4_K, kQ4_K, 512}, true, true, Into::kAddToInput};
  check(small.as_case("2048x512", 24, 2), small);
  const Layer dense = {.width = 896, .shared = {kQ8_0, kQ6_K, 4864}};
  check(dense.as_case("896x4864", 24, 2), dense);
}

TEST_P(Parity, FeedForwardLargeValuesAndNaN) {
  for (const Type type : {kF16, kQ8_0, kQ4_K, kIQ3_S}) {
    for (const Edit edit : {add_large_values, add_nan}) {
      const Layer layer = {.experts = {type, type, 256}, .shared = {type, type, 256}, .edit = edit};
      check(layer.as_case(str("{} {}", name_of(type), edit == add_nan ? "NaN" : "large"), 70), layer);
    }
  }
}

Rig::Problem mix_streams(Type type, int num_streams, int width, int rank, bool inject, Edit edit = leave_alone) {
  return [=](Rig& rig) -> std::vector<Operation> {
    const int total = num_streams * width;
    const auto gain = static_cast<float>(num_streams);
    MixStreams op = {rig.input(edited_rows(rig, total, edit)), num_streams, rig.norm(total)};
    op.down = rig.matrix(type, total, rank, 1, gain);
    op.up = rig.matrix(rank % unit_of(type) == 0 ? type : kQ8_0, rank, total, 1, 2);
    op.out = rig.output({"out", width, tolerance_of(type)});
    if (inject) {
      op.inject = rig.matrix(type, total, num_streams, 1, gain);
      op.write_weights = rig.output({"write_weights", num_streams, tolerance_of(type)});
    }
    return {op};
  };
}

TEST_P(Parity, MixStreams) {
  check({"BF16 4x2560", 24, 3}, mix_streams(kBF16, 4, 2560, 320, true));
  for (const Type type : {kF32, kF16, kBF16, kQ8_0, kQ4_K}) {
    check({str("{} 4 streams", name_of(type)), 170, kPeriod},
          mix_streams(type, 4, std::max(64, unit_of(type)), 32, true));
    check({str("{} final", name_of(type)), 70, kPeriod}, mix_streams(type, 2, 256, 96, false));
  }
  for (const int num_streams : {1, 3, kMaxStreams}) {
    check({str("{} streams", num_streams), 70, kPeriod}, mix_streams(kBF16, num_streams, 192, 64, true));
  }
  check({"large values", 70, kPeriod}, mix_streams(kBF16, 4, 128, 32, true, add_large_values));
  check({"NaN", 70, kPeriod}, mix_streams(kBF16, 4, 128, 32, true, add_nan));
}

}  // namespace
}  // namespace basalt::parity
