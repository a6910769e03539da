#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <span>
#include <string>
#include <utility>
#include <vector>

#include "basalt/engine.h"
#include "gguf/model.h"
#include "gguf/scratch.h"

namespace basalt::test {

using Tokens = std::vector<int32_t>;

std::string golden_path(const std::string& architecture, const std::string& extension = ".gguf");
Tokens golden_tokens(const std::string& architecture, size_t most = SIZE_MAX);
std::vector<float> golden_logits(const std::string& architecture);

// The logits of all the positions, joined.
std::vector<float> logits_of(Engine& engine, std::span<const int32_t> tokens, const LogitsOptions& options = {});

// A model to change, by default a golden one, and a folder of its own to save it in.
class EditedModel {
 public:
  explicit EditedModel(gguf::Model file) : file_(std::move(file)) {}
  explicit EditedModel(const std::string& architecture) : EditedModel(gguf::Model::open(golden_path(architecture))) {}

  gguf::Metadata& metadata() { return file_.metadata(); }
  const gguf::Model& file() const { return file_; }
  std::string path(const std::string& name) const { return folder_ / name; }

  void remove(const std::string& name);
  // These replace a tensor of the same name.
  void put(const std::string& name, Type type, std::vector<int64_t> shape, std::span<const std::byte> data);
  void put(const std::string& name, std::vector<int64_t> shape, const std::vector<float>& values);
  void fill(const std::string& name, float value);

  // Saves it, and opens the file.
  Model open() const;

 private:
  gguf::Model file_;
  ScratchFolder folder_;
};

// Runs on each back end, and skips CUDA without a GPU.
class DeviceTest : public testing::TestWithParam<Device> {
 public:
  static auto all_devices() { return testing::Values(Device::kReference, Device::kCpu, Device::kCuda); }
  static std::string device_name(const testing::TestParamInfo<Device>& info);

 protected:
  void SetUp() override;
  static Engine load(const Model& model, int context = 0) { return Engine(model, {GetParam(), 2, context}); }
  // Rounding activations to 8 bits can change a position's experts, so only float32 is held to its worst position.
  static void expect_close(std::span<const float> got, std::span<const float> expected, size_t row_size);
};

}  // namespace basalt::test
