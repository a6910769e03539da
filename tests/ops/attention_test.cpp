// SelectBlocks and Attend, alone and in a whole layer.

#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/parity.h"

namespace basalt::parity {
namespace {

using enum Rope::Pairs;

Rope make_rope(Rig& rig, int num_pairs, Rope::Pairs pairs, float first_frequency = 1, float magnitude = 1) {
  std::vector<float> frequencies(num_pairs);
  for (int i = 0; i < num_pairs; ++i) {
    frequencies[i] = first_frequency * std::pow(1e-4F, static_cast<float>(i) / static_cast<float>(num_pairs));
  }
  return {num_pairs, pairs, rig.constant(frequencies), magnitude};
}

struct Indexer {
  int num_heads;
  int head_width;
  int block_size;
  int budget;
  int num_tokens;

  Case as_case() const {
    return {str("{} heads of {}, {} blocks of {}, {} tokens", num_heads, head_width, budget, block_size, num_tokens),
            num_tokens, num_tokens, std::max(0, num_tokens - 67)};
  }

  // Swaps are allowed for the share of tokens whose cut-off falls between two scores that fp16 cannot tell apart.
  SelectBlocks make(Rig& rig, const std::vector<float>& queries, const std::vector<float>& keys, Rope rope,
                    double swaps) const {
    SelectBlocks op = {
        num_heads,
        head_width,
        rig.norm(head_width),
        rig.norm(head_width),
        rope,
        rig.input(queries),
        rig.input(keys),
        rig.state(size_t{SelectBlocks::kRecentKeys} * head_width, kPoison),
        nullptr,
        rig.pages(num_tokens),
        {block_size, budget, rig.output<int32_t>({"blocks", budget, swaps, Result::Kind::kBlocks, block_size})}};
    op.block_keys = rig.cache(op.pages, SelectBlocks::kCacheType, op.numbers_per_page());
    return op;
  }
};

Rig::Problem with_random_scores(const Indexer& shape) {
  return [=](Rig& rig) -> std::vector<Operation> {
    const auto queries = rig.random_rows(shape.num_heads * shape.head_width);
    const auto keys = rig.random_rows(shape.head_width);
    const Rope rope = make_rope(rig, shape.head_width / 4, shape.num_heads == 3 ? kAdjacent : kHalves);
    return {shape.make(rig, queries, keys, rope, 0.03)};
  };
}

TEST_P(Parity, SelectBlocks) {
  for (const Indexer& shape : {Indexer{1, 32, 1, 7, 67}, Indexer{2, 32, 4, 4, 67}, Indexer{3, 64, 2, 33, 300},
                               Indexer{8, 64, 8, 5, 300}, Indexer{4, 128, 16, 3, 256}, Indexer{4, 128, 4, 512, 2300}}) {
    check(shape.as_case(), with_random_scores(shape));
  }
}

// Blocks have one of three scores, far apart, and for every third token all have 0. The better two occur once in
// `rarity` blocks each.
Rig::Problem with_ties(const Indexer& shape, int rarity) {
  return [=](Rig& rig) -> std::vector<Operation> {
    const size_t width = shape.head_width;
    std::vector<float> queries(width * shape.num_heads * rig.num_rows());
    std::vector<float> keys(width * rig.num_rows());
    float level = 0;
    for (int token = 0; token < rig.num_rows(); ++token) {
      if (token % shape.block_size == 0) level = static_cast<float>(std::max(1, 3 - rig.draw(rarity)));
      queries[width * shape.num_heads * token] = token % 3 == 0 ? -1 : 1;
      keys[width * token] = level;
      keys[width * token + 1] = 2;
    }
    return {shape.make(rig, queries, keys, make_rope(rig, 8, kHalves, 0), 0)};
  };
}

TEST_P(Parity, SelectBlocksTies) {
  for (const Indexer& shape : {Indexer{2, 32, 4, 4, 67}, Indexer{4, 128, 4, 40, 600}, Indexer{1, 32, 1, 512, 2300}}) {
    check(shape.as_case(), with_ties(shape, 3));
  }
}

// The last tokens of a context, whose earlier inputs repeat.
Case at_end_of(int context, const Case& test_case) {
  constexpr int kPeriod = 1040;
  return {.name = str("{} at the end of {}", test_case.name, context),
          .num_tokens = test_case.num_tokens,
          .num_distinct = kPeriod,
          .num_skipped = context - test_case.num_tokens};
}

// The best blocks lie all over the context, and the cut falls among equal ones.
TEST_P(Parity, SelectBlocksAtFullDepth) {
  for (const Indexer& shape : {Indexer{2, 64, 4, 512, 18}, Indexer{1, 32, 1, 2048, 6}}) {
    check(at_end_of(262144, shape.as_case()), with_ties(shape, 100));
  }
  const Indexer shape = {4, 128, 4, 20, 67};
  check(at_end_of(20000, shape.as_case()), with_random_scores(shape));
}

struct Attention {
  int num_heads;
  int num_kv_heads;
  int head_width;
  int num_tokens;
  bool gated = false;
  bool norms = false;
  int num_pairs = head_width / 2;
  Rope::Pairs pairs = kHalves;
  float first_frequency = 1;
  float magnitude = 1;
  int block_size = 0;  // 0 for dense attention.
  int budget = 0;
  bool with_nan = false;
  Type cache_type = Type::kF16;

  Case as_case(int depth = 0) const {
    return {str("{}/{} heads of {}{}, {} tokens", num_heads, num_kv_heads, head_width,
                block_size > 0 ? str(", {} blocks of {}", budget, block_size) : "", num_tokens),
            num_tokens, num_tokens, depth};
  }

  Selection make_selection(Rig& rig) const {
    if (block_size == 0) return {};
    std::vector<int32_t> blocks(static_cast<size_t>(rig.num_rows()) * budget, kPoison);
    for (int token = rig.num_skipped(); token < rig.num_skipped() + num_tokens; ++token) {
      const int num_blocks = (token + 1) / block_size;
      for (int block = 0, taken = 0; block < num_blocks; ++block) {
        if (rig.draw(num_blocks - block) < budget - taken) blocks[token % rig.num_rows() * budget + taken++] = block;
      }
    }
    return {block_size, budget, rig.input(blocks)};
  }

  int query_width() const { return num_heads * head_width * (gated ? 2 : 1); }
  int kv_width() const { return num_kv_heads * head_width; }

  // Queries of magnitude 2 make a softmax sharp enough that a single missing position shows.
  Attend make(Rig& rig, const float* queries, const float* keys, const float* values, float* out) const {
    Attend op = {num_heads,
                 num_kv_heads,
                 head_width,
                 gated,
                 norms ? rig.norm(head_width, 2) : Norm{},
                 norms ? rig.norm(head_width) : Norm{},
                 make_rope(rig, num_pairs, pairs, first_frequency, magnitude),
                 queries,
                 keys,
                 values};
    op.pages = rig.pages(num_tokens);
    op.cache_type = cache_type;
    op.cache = rig.cache(op.pages, cache_type, op.numbers_per_page());
    op.selection = make_selection(rig);
    op.out = out;
    return op;
  }

  std::vector<Operation> operator()(Rig& rig) const {
    std::vector<float> queries = rig.random_rows(query_width(), 2);
    std::vector<float> keys = rig.random_rows(kv_width());
    if (with_nan)
      queries[6 * static_cast<size_t>(query_width()) - 1] = keys[3] = std::numeric_limits<float>::quiet_NaN();
    return {make(rig, rig.input(queries), rig.input(keys), rig.input(rig.random_rows(kv_width())),
                 rig.output({"out", num_heads * head_width, 2.5e-3}))};
  }
};

TEST_P(Parity, Attend) {
  for (const Attention& shape :
       {Attention{1, 1, 64, 256}, Attention{9, 3, 64, 170, false, false, 32, kAdjacent},
        Attention{4, 4, 128, 170, false, true, 64, kHalves, 1, 1.2F},
        Attention{20, 1, 64, 70, true, false, 12, kAdjacent}, Attention{32, 4, 128, 70, false, true},
        Attention{16, 2, 256, 70, true, true, 32}, Attention{24, 2, 256, 70, true, true, 32}}) {
    check(shape.as_case(), shape);
  }
  Attention spoiled = {4, 2, 64, 70};
  spoiled.with_nan = true;
  check({"NaN", spoiled.num_tokens}, spoiled);
}

// The windows cross positions 256, 1024 and 2048. A first frequency of 120 gives the angles of position 250,000.
TEST_P(Parity, AttendDeep) {
  for (const Attention& shape : {Attention{6, 2, 128, 290, false, true}, Attention{2, 1, 256, 1060, true, true, 32},
                                 Attention{2, 1, 64, 2080, false, false, 32, kHalves, 120}}) {
    check(shape.as_case(shape.num_tokens - kMaxWindow), shape);
  }
}

Attention sparse(Attention shape, int block_size, int budget) {
  shape.block_size = block_size;
  shape.budget = budget;
  return shape;
}

Attention quantized(Attention shape) {
  shape.cache_type = Type::kQ8_0;
  return shape;
}

TEST_P(Parity, AttendSparse) {
  for (const Attention& shape : {sparse({4, 2, 64, 70}, 1, 7), sparse({24, 2, 256, 70, true, true, 32}, 4, 4),
                                 sparse({3, 1, 128, 300}, 16, 3), sparse({2, 2, 64, 300}, 2, 70),
                                 sparse({12, 1, 64, 1100, true, true}, 8, 5), sparse({1, 1, 64, 2200}, 4, 512)}) {
    check(shape.as_case(shape.num_tokens > 70 ? shape.num_tokens - kMaxWindow : 0), shape);
  }
}

TEST_P(Parity, AttendWithQ8Cache) {
  Attention spoiled = {4, 2, 64, 70};
  spoiled.with_nan = true;
  for (const Attention& shape : {Attention{9, 3, 64, 600}, Attention{8, 2, 128, 290, false, true},
                                 sparse({12, 1, 256, 330, true, true, 32}, 4, 30), spoiled}) {
    check(shape.as_case(shape.num_tokens - kMaxWindow), quantized(shape));
  }
}

// Deep enough that a GPU's blocks take several tiles each. The sparse prompts cross from masking to gathering.
TEST_P(Parity, AttendFarBack) {
  const std::vector<std::pair<int, Attention>> cases = {
      {65540, {1, 1, 64, 6, false, false, 4}},
      {2052, {16, 4, 256, 9, true, true, 4}},
      {1028, quantized({18, 9, 128, 10, false, true, 4})},
      {4100, sparse({12, 1, 256, 18, true, true, 4}, 4, 128)},
      {8196, quantized(sparse({9, 9, 64, 8, false, false, 4}, 4, 256))},
  };
  for (const auto& [context, shape] : cases) check(at_end_of(context, shape.as_case()), shape);
}

// Each operation reads what the one before it wrote, and the second layer overwrites the first one's buffers.
TEST_P(Parity, ProgramOfTwoLayers) {
  constexpr int kWidth = 256;
  constexpr int kTokens = 170;
  constexpr int kExperts = 8;
  check({"two layers", kTokens}, [](Rig& rig) {
    const Attention shape = {4, 2, 64, kTokens, true, true};
    const auto buffer = [&](const char* name, int width) { return rig.output({name, width, 0.05}); };
    float* queries = buffer("queries", shape.query_width());
    float* keys = buffer("keys", shape.kv_width());
    float* values = buffer("values", shape.kv_width());
    float* attended = buffer("attended", kWidth);
    const Output residual = {buffer("residual", kWidth), Output::Mode::kAdd};
    const Routes routes = {2, rig.output<int32_t>({"experts", 2, 0, Result::Kind::kIndices}), buffer("weights", 2)};
    const auto matrix = [&](Type type, int rows, int count = 1) { return rig.matrix(type, kWidth, rows, count); };

    std::vector<int32_t> tokens(kTokens);
    for (int32_t& token : tokens) token = rig.draw(100);
    std::vector<Operation> program = {
        Embed{rig.matrix(Type::kQ8_0, kWidth, 100, 1, 16), rig.input(tokens), 1, residual.values}};
    for (const Type type : {Type::kQ4_K, Type::kIQ3_S}) {
      program.emplace_back(Project{{residual.values, rig.norm(kWidth)},
                                   {{matrix(type, shape.query_width()), {queries}},
                                    {matrix(Type::kBF16, shape.kv_width()), {keys}},
                                    {matrix(Type::kQ6_K, shape.kv_width()), {values}}}});
      program.emplace_back(shape.make(rig, queries, keys, values, attended));
      program.emplace_back(Project{{attended}, {{matrix(type, kWidth), residual}}});
      program.emplace_back(Route{rig.input(rig.random_rows(kExperts)), kExperts, routes});
      const auto experts = [&] { return matrix(type, kWidth, kExperts); };
      program.emplace_back(FeedForward{
          {residual.values, rig.norm(kWidth)}, {experts(), experts(), experts()}, routes, {}, nullptr, residual});
    }
    return program;
  });
}

}  // namespace
}  // namespace basalt::parity
