#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <numeric>

#include "basalt/error.h"
#include "formats/half.h"
#include "gguf/model.h"
#include "ops/arithmetic.h"

namespace basalt {
namespace {

TEST(Formats, DecodeToTheBitsOfTheGgufPackage) {
  const gguf::Model file = gguf::Model::open("tests/data/golden/formats.gguf");
  for (const TypeInfo& info : all_types()) {
    if (info.type == Type::kF32) continue;
    const TensorView blocks = file.tensor(info.name).view;
    const TensorView expected = file.tensor(std::string(info.name) + ".expected").view;
    std::vector<float> weights(blocks.columns * blocks.rows);
    ASSERT_EQ(weights.size() * sizeof(float), expected.size_bytes()) << info.name;
    decode(info.type, blocks.data, weights);
    EXPECT_EQ(std::memcmp(std::as_bytes(std::span(weights)).data(), expected.data, expected.size_bytes()), 0)
        << info.name;
  }
}

TEST(Formats, RandomBlocksHaveTheSizeAskedFor) {
  constexpr int kCount = 1 << 16;
  for (const TypeInfo& info : all_types()) {
    std::vector<std::byte> blocks(row_bytes(info.type, kCount));
    std::vector<float> weights(kCount);
    fill_random_blocks(info.type, 7, 0.02F, blocks);
    decode(info.type, blocks.data(), weights);
    EXPECT_NEAR(std::accumulate(weights.begin(), weights.end(), 0.0) / kCount, 0, 0.002) << info.name;
    EXPECT_NEAR(std::sqrt(std::inner_product(weights.begin(), weights.end(), weights.begin(), 0.0) / kCount), 0.02,
                0.003)
        << info.name;
  }
}

TEST(Formats, AreFoundByNameAndNumber) {
  EXPECT_EQ(type_from_name("iq3_s"), Type::kIQ3_S);
  EXPECT_EQ(type_from_name("Q4_K_M"), std::nullopt);
  EXPECT_EQ(type_from_id(42), Type::kQ2_0);
  EXPECT_EQ(type_from_id(256), std::nullopt);
  EXPECT_THROW(row_bytes(Type::kQ4_K, 640), Error);
}

TEST(Half, RoundsToNearestWithTiesToEven) {
  for (uint16_t bits = 0; bits < 0x7BFF; ++bits) {
    const float low = Half{bits}.value();
    const float middle = (low + Half{static_cast<uint16_t>(bits + 1)}.value()) / 2;
    ASSERT_EQ(Half::from(-low).bits, bits | 0x8000);
    ASSERT_EQ(Half::from(std::nextafter(middle, 0.0F)).bits, bits);
    ASSERT_EQ(Half::from(middle).bits, bits + bits % 2);
  }
  EXPECT_EQ(Half::from(65520).value(), INFINITY);
  EXPECT_TRUE(std::isnan(Half::from(NAN).value()));
}

TEST(Exponential, IsAccurateOverItsRange) {
  for (int i = -87000; i <= 88000; i += 7) {
    const float x = static_cast<float>(i) / 1000;
    ASSERT_NEAR(exponential(x) / std::exp(static_cast<double>(x)), 1, 3e-7) << x;
  }
  EXPECT_EQ(sigmoid(INFINITY), 1);
  EXPECT_TRUE(std::isnan(exponential(NAN)));
}

}  // namespace
}  // namespace basalt
