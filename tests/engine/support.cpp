#include "engine/support.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <utility>

#include "backends/backends.h"
#include "gguf/files.h"
#include "gguf/writer.h"

namespace basalt::test {

std::string golden_path(const std::string& architecture, const std::string& extension) {
  return "tests/data/golden/" + architecture + extension;
}

Tokens golden_tokens(const std::string& architecture, size_t most) {
  std::ifstream file(golden_path(architecture, ".tokens"));
  Tokens tokens;
  for (int32_t token = 0; tokens.size() < most && file >> token;) tokens.push_back(token);
  return tokens;
}

std::vector<float> golden_logits(const std::string& architecture) {
  const gguf::MappedFile file(golden_path(architecture, ".logits.npy"));
  const std::span<const std::byte> data = file.bytes().subspan(file.text().find('\n') + 1);
  std::vector<float> logits(data.size() / sizeof(float));
  std::memcpy(logits.data(), data.data(), data.size());
  return logits;
}

std::vector<float> logits_of(Engine& engine, std::span<const int32_t> tokens, const LogitsOptions& options) {
  std::vector<float> all;
  int expected_position = options.first_position;
  engine.compute_logits(tokens, options, [&](int position, std::span<const float> logits) {
    EXPECT_EQ(position, expected_position++);
    all.insert(all.end(), logits.begin(), logits.end());
  });
  EXPECT_EQ(expected_position, tokens.size());
  return all;
}

void EditedModel::remove(const std::string& name) {
  const auto old = std::make_shared<gguf::Model>(std::exchange(file_, {}));
  file_.metadata() = old->metadata();
  for (const gguf::Tensor& tensor : old->tensors()) {
    if (tensor.name != name) file_.add(tensor, old);
  }
}

void EditedModel::put(const std::string& name, Type type, std::vector<int64_t> shape, std::span<const std::byte> data) {
  const auto copy = std::make_shared<std::vector<std::byte>>(data.begin(), data.end());
  remove(name);
  file_.add(gguf::make_tensor(name, type, std::move(shape), copy->data()), copy);
}

void EditedModel::put(const std::string& name, std::vector<int64_t> shape, const std::vector<float>& values) {
  put(name, Type::kF32, std::move(shape), std::as_bytes(std::span(values)));
}

void EditedModel::fill(const std::string& name, float value) {
  const gguf::Tensor& tensor = file_.tensor(name);
  put(name, tensor.shape, std::vector(tensor.view.columns * tensor.view.rows * tensor.view.count, value));
}

Model EditedModel::open() const {
  gguf::write(path("model.gguf"), file_);
  return Model::open(path("model.gguf"));
}

std::string DeviceTest::device_name(const testing::TestParamInfo<Device>& info) {
  if (info.param == Device::kReference) return "reference";
  return info.param == Device::kCpu ? "cpu" : "cuda";
}

void DeviceTest::expect_close(std::span<const float> got, std::span<const float> expected, size_t row_size) {
  ASSERT_EQ(got.size(), expected.size());
  std::vector<double> errors;
  for (size_t row = 0; row < got.size(); row += row_size) {
    double difference = 0;
    double size = 0;
    for (size_t i = row; i < row + row_size; ++i) {
      difference += std::pow(got[i] - expected[i], 2);
      size += std::pow(expected[i], 2);
    }
    errors.push_back(std::sqrt(difference / size));
  }
  std::ranges::sort(errors);
  if (GetParam() == Device::kReference) {
    EXPECT_LT(errors.back(), 1e-4);
  } else {
    EXPECT_LT(errors[errors.size() / 2], 0.04);
  }
}

void DeviceTest::SetUp() {
  if (GetParam() == Device::kCuda && !cuda_available()) GTEST_SKIP() << "no GPU, or a build without CUDA";
}

}  // namespace basalt::test
