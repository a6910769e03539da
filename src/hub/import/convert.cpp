#include "hub/import/convert.h"

#include <algorithm>
#include <deque>
#include <future>
#include <thread>

#include "base/fail.h"
#include "formats/encode.h"
#include "gguf/writer.h"
#include "hub/hub.h"
#include "hub/import/config.h"
#include "hub/import/layout.h"
#include "model/checkpoint.h"

namespace basalt::hub {
namespace {

constexpr int64_t kValuesPerTask = 1 << 20;
constexpr int kTasksPerRelease = 32;
constexpr uint32_t kQuantizationVersion = 2;

// llama.cpp's label for a file that is mostly of this type.
uint32_t file_type(Type type) {
  return type == Type::kQ8_0 ? 7 : type == Type::kBF16 ? 32 : static_cast<uint32_t>(type);
}

// What chooses experts or tokens, and all that is small, keeps its precision.
Type choose_type(std::string_view name, const LazyTensor& tensor, Type wanted) {
  const auto has = [&](std::string_view part) { return name.find(part) != std::string_view::npos; };
  if (tensor.shape.size() == 1 || has("conv1d") || has("ffn_gate_inp")) return Type::kF32;
  if (wanted != Type::kQ8_0) return wanted;
  return has("indexer") || tensor.columns() % type_info(wanted).block_size != 0 ? Type::kBF16 : wanted;
}

std::vector<std::byte> encode_rows(const LazyTensor& tensor, Type type, int64_t first, int64_t count) {
  const size_t stride = row_bytes(type, tensor.columns());
  std::vector<std::byte> encoded(stride * count);
  std::vector<float> values(tensor.columns());
  for (int64_t row = 0; row < count; ++row) {
    tensor.read_row(first + row, values);
    if (!encode(type, values, &encoded[row * stride])) {
      fail("the tensor {} holds a value that is not finite in {}", tensor.name, type_info(type).name);
    }
  }
  return encoded;
}

// Encodes a few rows on each core, and passes the results on in order.
void encode_all(const gguf::Model& model, const LazyTensors& tensors,
                const std::function<void(std::span<const std::byte>)>& consume) {
  const size_t max_tasks = std::thread::hardware_concurrency() + 1;
  std::deque<std::future<std::vector<std::byte>>> tasks;
  const auto drain_to = [&](size_t size) {
    for (; tasks.size() > size; tasks.pop_front()) consume(tasks.front().get());
  };
  for (const gguf::Tensor& output : model.tensors()) {
    const LazyTensor& tensor = tensors.at(output.name);
    const int64_t step = std::max<int64_t>(kValuesPerTask / tensor.columns(), 1);
    for (int64_t first = 0; first < tensor.total_rows(); first += step) {
      const int64_t count = std::min(step, tensor.total_rows() - first);
      tasks.push_back(std::async(std::launch::async, encode_rows, std::cref(tensor), output.view.type, first, count));
      drain_to(max_tasks);
    }
  }
  drain_to(0);
}

}  // namespace

bool is_import_type(Type type) { return type == Type::kQ8_0 || type_info(type).block_size == 1; }

void check_description(const std::filesystem::path& folder) {
  const Config config(folder);
  gguf::Metadata metadata = config.metadata(false);
  model::read_geometry(metadata);
  add_tokenizer(folder, config, metadata);
}

void convert(const std::string& folder, const std::string& output_path, Type type, const ProgressCallback& progress) {
  if (!is_import_type(type)) fail("a checkpoint converts to {}, not to {}", kImportTypeNames, type_info(type).name);
  const Config config(folder);
  const Safetensors weights(folder);
  const std::string name = checkpoint_name(folder);

  gguf::Model model;
  gguf::Metadata& metadata = model.metadata();
  metadata = config.metadata(has_draft_layer(weights));
  config.add_ngram_keys(weights, metadata);
  add_tokenizer(folder, config, metadata);
  metadata.set("general.name", name);
  metadata.set("general.file_type", file_type(type));
  metadata.set("general.quantization_version", kQuantizationVersion);

  LazyTensors tensors = lay_out(weights, model::read_geometry(metadata), config.is_head_tied());
  if (const std::vector<float> divisors = config.rope_divisors(); !divisors.empty()) {
    const auto read = [divisors](int64_t, std::span<float> out) { std::ranges::copy(divisors, out.begin()); };
    tensors[std::string(model::kRopeDivisorsName)] = {"rope_scaling", {std::ssize(divisors)}, read};
  }
  for (const auto& [key, tensor] : tensors) {
    model.add(gguf::make_tensor(key, choose_type(key, tensor, type), tensor.shape), nullptr);
  }
  // The loader's own check: what is written will load.
  if (model::Checkpoint(model).geometry().vocabulary_size != config["vocab_size"].natural()) {
    config["vocab_size"].reject("the embedding has another number of rows");
  }

  gguf::Writer writer(output_path, metadata, {model.tensors().begin(), model.tensors().end()});
  Progress state{"Converting", name, 0, model.size_bytes()};
  int num_tasks = 0;
  encode_all(model, tensors, [&](std::span<const std::byte> encoded) {
    writer.write(encoded);
    if (++num_tasks % kTasksPerRelease == 0) weights.release_pages();
    state.done_bytes += encoded.size();
    if (progress) progress(state);
  });
  writer.finish();
}

}  // namespace basalt::hub
