#include "gguf/parser.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "base/portable.h"
#include "gguf/layout.h"

namespace basalt::gguf {
namespace {

// The largest published models have a header of 11 MB, under 100 keys and a few thousand tensors.
constexpr size_t kMaxHeaderMiB = 256;
constexpr uint64_t kMaxEntries = 1 << 18;
constexpr size_t kMaxNameBytes = 1024;

class Cursor {
 public:
  explicit Cursor(std::string_view file) : file_(file), end_(std::min(file.size(), kMaxHeaderMiB << 20)) {}

  size_t position() const { return position_; }
  std::string_view since(size_t start) const { return file_.substr(start, position_ - start); }

  std::string_view take(uint64_t count, size_t element_bytes = 1) {
    if (count > (end_ - position_) / element_bytes) {
      if (end_ < file_.size()) fail("the header is damaged: it claims more than {} MiB", kMaxHeaderMiB);
      fail("the file is cut short or damaged: its header runs past the end, at {} bytes", file_.size());
    }
    const size_t start = position_;
    position_ += count * element_bytes;
    return since(start);
  }

  template <class T>
  T number() {
    T value{};
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  std::string_view string() { return take(number<uint64_t>()); }

  // Names end up in messages, so they must be plain.
  std::string_view name() {
    const std::string_view text = string();
    const auto is_control = [](unsigned char letter) { return letter < 0x20 || letter == 0x7F; };
    if (text.empty() || text.size() > kMaxNameBytes || std::ranges::any_of(text, is_control)) {
      fail("the header is damaged: {} is not a name", quote(text));
    }
    return text;
  }

  uint64_t entry_count(std::string_view what) {
    const auto count = number<uint64_t>();
    if (count > kMaxEntries) fail("the header is damaged: it claims {} {}; the limit is {}", count, what, kMaxEntries);
    return count;
  }

 private:
  std::string_view file_;
  size_t end_;
  size_t position_ = 0;
};

std::string_view describe_foreign(std::string_view file) {
  if (file.empty()) return "it is empty";
  if (file.starts_with('<')) return "it is a web page, perhaps saved in place of the download";
  if (file.size() > 10 && file.substr(8, 2) == "{\"") return "it looks like safetensors; give its folder instead";
  return "it does not begin with \"GGUF\"";
}

void check_signature(std::string_view file, Cursor& cursor) {
  if (!file.starts_with(kMagic)) fail("not a GGUF file: {}", describe_foreign(file));
  cursor.take(kMagic.size());
  const auto version = cursor.number<uint32_t>();
  if (version == kVersion << 24) fail("big-endian GGUF files are not supported");
  if (version != 2 && version != kVersion) fail("GGUF version {} is not supported, only 2 and 3", version);
}

ValueType read_value_type(Cursor& cursor, std::string_view key) {
  const auto id = cursor.number<uint32_t>();
  if (id > static_cast<uint32_t>(ValueType::kF64)) fail("the key {} has the unknown value type {}", key, id);
  return static_cast<ValueType>(id);
}

Value read_value(Cursor& cursor, std::string_view key) {
  Value value;
  value.type = read_value_type(cursor, key);
  value.is_array = value.type == ValueType::kArray;
  if (value.is_array) {
    value.type = read_value_type(cursor, key);
    value.count = cursor.number<uint64_t>();
    if (value.type == ValueType::kArray) fail("the key {} is an array of arrays, which is not supported", key);
  }
  const size_t start = cursor.position();
  if (value.type == ValueType::kString) {
    for (uint64_t i = 0; i < value.count; ++i) cursor.string();
  } else {
    cursor.take(value.count, value_bytes(value.type));
  }
  value.bytes = cursor.since(start);
  return value;
}

Tensor read_tensor(Cursor& cursor) {
  const std::string_view name = cursor.name();
  const auto rank = cursor.number<uint32_t>();
  if (rank > kMaxDimensions) fail("the tensor {} claims {} dimensions", name, rank);
  std::vector<int64_t> shape(std::max(rank, 1U), 1);
  for (uint32_t i = 0; i < rank; ++i) shape[i] = cursor.number<int64_t>();
  const auto type_id = cursor.number<uint32_t>();
  const std::optional<Type> type = type_from_id(type_id);
  if (!type) fail("the tensor {} has the unsupported type {}; try another quantization of the model", name, type_id);
  return make_tensor(std::string(name), *type, std::move(shape));
}

// `offsets` pairs a distance from the start of the data with the index of a tensor.
void locate_data(std::string_view file, size_t header_bytes, std::vector<std::pair<uint64_t, size_t>> offsets,
                 Contents& contents) {
  const auto alignment = static_cast<uint64_t>(contents.metadata.integer(kAlignmentKey, kDefaultAlignment));
  if (!std::has_single_bit(alignment) || alignment < 8 || alignment > 1U << 30) {
    fail("{} is {}, which is not a power of two from 8 to 2^30", kAlignmentKey, alignment);
  }
  // A file with no tensors may end before the padding.
  const size_t data_start = round_up(header_bytes, alignment);
  const std::string_view data = file.substr(std::min(data_start, file.size()));
  std::ranges::sort(offsets);
  size_t end = 0;
  for (const auto& [offset, index] : offsets) {
    Tensor& tensor = contents.tensors[index];
    if (offset % alignment != 0) fail("the tensor {} is not aligned to {} bytes", tensor.name, alignment);
    if (offset < end) fail("the tensor {} overlaps another", tensor.name);
    if (offset > data.size() || tensor.view.size_bytes() > data.size() - offset) {
      fail("the file is cut short: it ends at {} bytes, before the end of the tensor {}", file.size(), tensor.name);
    }
    tensor.view.data = reinterpret_cast<const std::byte*>(&data[offset]);
    end = offset + tensor.view.size_bytes();
  }
}

}  // namespace

Contents parse(std::string_view file) {
  Cursor cursor(file);
  check_signature(file, cursor);
  const uint64_t num_tensors = cursor.entry_count("tensors");
  const uint64_t num_keys = cursor.entry_count("keys");

  Contents contents;
  for (uint64_t i = 0; i < num_keys; ++i) {
    const std::string_view key = cursor.name();
    if (contents.metadata.contains(key)) fail("the key {} occurs twice", key);
    contents.metadata.set(key, read_value(cursor, key));
  }
  std::vector<std::pair<uint64_t, size_t>> offsets;
  for (size_t i = 0; i < num_tensors; ++i) {
    contents.tensors.push_back(read_tensor(cursor));
    offsets.emplace_back(cursor.number<uint64_t>(), i);
  }
  locate_data(file, cursor.position(), std::move(offsets), contents);
  return contents;
}

}  // namespace basalt::gguf
