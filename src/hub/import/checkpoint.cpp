#include "hub/import/checkpoint.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "base/fail.h"
#include "gguf/metadata.h"
#include "hub/json.h"
#include "hub/strings.h"

namespace basalt::hub {
namespace fs = std::filesystem;

std::vector<std::string> weight_files(const fs::path& folder) {
  const Json index = Json::read_if_present(folder / kWeightIndexFile);
  if (!index || access((folder / kSingleWeightFile).c_str(), F_OK) == 0) return {std::string(kSingleWeightFile)};
  std::vector<std::string> names;
  for (const Json& name : index["weight_map"].children()) {
    if (!is_word(name.string(), "-._")) name.reject("it should be the name of a file in the same folder");
    names.emplace_back(name.string());
  }
  if (names.empty()) index["weight_map"].reject("it should name the files of the tensors");
  std::ranges::sort(names);
  names.erase(std::ranges::unique(names).begin(), names.end());
  return names;
}

std::string checkpoint_name(const fs::path& folder) {
  const fs::path full = (fs::absolute(folder) / "").lexically_normal().parent_path();
  if (full.parent_path().filename() != "snapshots") return full.filename();
  const std::string repository = full.parent_path().parent_path().filename();
  const size_t dashes = repository.rfind("--");
  return dashes == std::string::npos ? repository : repository.substr(dashes + 2);
}

Safetensors::Safetensors(const fs::path& folder) {
  for (const std::string& name : weight_files(folder)) add_file(folder / name);
}

// A file is the 64-bit length of a JSON header, the header, and the data that the header's offsets refer to.
void Safetensors::add_file(const std::string& path) {
  constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
  const gguf::MappedFile& file = *files_.emplace_back(std::make_unique<gguf::MappedFile>(path));
  uint64_t header_bytes = kMaxHeaderBytes;
  if (file.bytes().size() > sizeof header_bytes) std::memcpy(&header_bytes, file.bytes().data(), sizeof header_bytes);
  if (header_bytes >= kMaxHeaderBytes) fail("{} is not a safetensors file", path);
  if (sizeof header_bytes + header_bytes > file.bytes().size()) fail("{} is cut short, inside its header", path);
  const std::span<const std::byte> data = file.bytes().subspan(sizeof header_bytes + header_bytes);

  size_t claimed_bytes = 0;
  for (const Json& entry : Json::parse(file.text().substr(sizeof header_bytes, header_bytes), path).children()) {
    const std::string_view name = entry.key();
    if (name == "__metadata__") continue;
    if (!is_word(name, "-._")) fail("{}: {} is not the name of a tensor", path, gguf::quote(name));
    const std::vector<Json> offsets = entry["data_offsets"].children();
    if (offsets.size() != 2 || offsets[0].natural() > offsets[1].natural()) entry.reject("its offsets are no range");
    const auto start = static_cast<size_t>(offsets[0].natural());
    const auto end = static_cast<size_t>(offsets[1].natural());
    if (end > data.size()) fail("{} is cut short, before the end of the tensor {}", path, name);
    claimed_bytes += end - start;
    if (claimed_bytes > data.size()) fail("{}: its tensors overlap", path);

    StoredTensor tensor{std::string(entry["dtype"].string()), {}, data.subspan(start, end - start)};
    for (const Json& length : entry["shape"].children()) {
      if (length.natural() != 1) tensor.shape.push_back(length.natural());
    }
    if (tensor.shape.empty()) tensor.shape = {1};
    std::ranges::reverse(tensor.shape);
    if (!tensors_.emplace(name, std::move(tensor)).second) fail("{}: another file also has the tensor {}", path, name);
  }
}

void Safetensors::release_pages() const {
  for (const auto& file : files_) file->advise(file->bytes(), MADV_DONTNEED);
}

}  // namespace basalt::hub
