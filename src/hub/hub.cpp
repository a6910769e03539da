#include "hub/hub.h"

#include <algorithm>
#include <filesystem>

#include "base/fail.h"
#include "formats/tensor.h"
#include "gguf/metadata.h"
#include "hub/cache.h"
#include "hub/digest.h"
#include "hub/import/checkpoint.h"
#include "hub/import/convert.h"
#include "hub/remote.h"
#include "hub/selection.h"
#include "model/draft_file.h"

namespace basalt::hub {
namespace fs = std::filesystem;
namespace {

constexpr size_t kFingerprintDigits = 12;

template <class Function>
std::string naming_file_errors(const Function& function) {
  try {
    return function();
  } catch (const fs::filesystem_error& error) {
    fail("cannot use {}: {}", error.path1().native(), error.code().message());
  }
}

bool has_all(const fs::path& folder, const std::vector<std::string>& paths) {
  return std::ranges::all_of(paths, [&](const std::string& path) { return fs::exists(folder / path); });
}

bool can_import_as(std::string_view quant) {
  const std::optional<Type> type = type_from_name(quant);
  return quant.empty() || (type && is_import_type(*type));
}

// Changes when any file of the checkpoint does, or the converter.
std::string fingerprint(const fs::path& folder) {
  std::vector<std::string> names = weight_files(folder);
  names.insert(names.end(), kDescriptionFiles.begin(), kDescriptionFiles.end());
  Digest digest = Digest::sha256().add(kConverterVersion);
  for (const std::string& name : names) {
    const fs::path path = folder / name;
    if (!fs::exists(path)) continue;
    digest.add(str("{} {} {}\n", name, fs::file_size(path), fs::last_write_time(path).time_since_epoch().count()));
  }
  return digest.finish().substr(0, kFingerprintDigits);
}

// `destination` holds the conversions of this checkpoint alone. A new one replaces the older ones of its type.
std::string import_once(const fs::path& folder, Type type, const fs::path& destination,
                        const ProgressCallback& progress) {
  const std::string prefix = str("{}-", type_info(type).name);
  const fs::path output = destination / str("{}{}.gguf", prefix, fingerprint(folder));
  if (fs::exists(output)) return output;
  const FileLock lock(destination / "lock", checkpoint_name(folder), progress);
  if (!fs::exists(output)) convert(folder, output, type, progress);
  for (const std::string& name : files_under(destination)) {
    if (name.starts_with(prefix) && name != output.filename()) fs::remove(destination / name);
  }
  return output;
}

// A repository, asked about on the network only for what the cache lacks.
class Repository {
 public:
  Repository(std::string_view name, const Settings& settings, ProgressCallback progress)
      : settings_(settings), progress_(std::move(progress)), cache_(settings, name) {}

  std::string model(std::string_view quant) {
    if (std::string cached = cached_gguf(quant.empty() ? default_quant() : quant); !cached.empty()) return cached;
    if (settings_.offline && quant.empty()) {
      if (std::string cached = cached_gguf(""); !cached.empty()) return cached;
    }
    if (can_import_as(quant) && !cached_checkpoint().empty()) return import(quant);
    const std::vector<std::string> models = gguf_models(remote().files());
    return models.empty() ? import(quant) : download_gguf(models, quant);
  }

  fs::path checkpoint() {
    if (fs::path cached = cached_checkpoint(); !cached.empty()) return cached;
    const std::vector<std::string> files = remote().files();
    const auto has = [&](std::string_view name) { return std::ranges::binary_search(files, name); };
    if (!has(kSingleWeightFile) && !has(kWeightIndexFile)) {
      fail("{} holds no {}{}", cache_.name(), gguf_models(files).empty() ? "GGUF model and no " : "",
           kSingleWeightFile);
    }
    std::vector<std::string> description;
    for (const std::string_view name : kDescriptionFiles) {
      if (has(name)) description.emplace_back(name);
    }
    const fs::path folder = remote().download(description);
    check_description(folder);  // Before gigabytes are spent on it.
    return remote().download(weight_files(folder));
  }

 private:
  RemoteRepository& remote() {
    if (settings_.offline) fail("this model of {} is not in the cache, and HF_HUB_OFFLINE is set", cache_.name());
    if (!remote_) remote_.emplace(settings_, cache_, progress_);
    return *remote_;
  }

  // The choice depends on all that the hub offers, so it is noted when it is made.
  fs::path default_note() const { return cache_.own_folder() / "default"; }

  std::string default_quant() const {
    const std::string noted = read_note(default_note());
    return noted.empty() ? std::string(kPreferredQuant) : noted;
  }

  std::string cached_gguf(std::string_view quant) const {
    for (const fs::path& snapshot : cache_.snapshots()) {
      std::vector<std::string> models = gguf_models(files_under(snapshot));
      std::erase_if(models, [&](const std::string& model) { return !has_all(snapshot, parts_of(model)); });
      if (const std::string chosen = choose_model(models, quant); !chosen.empty()) return snapshot / chosen;
    }
    return {};
  }

  fs::path cached_checkpoint() const {
    for (const fs::path& snapshot : cache_.snapshots()) {
      if (has_all(snapshot, {"config.json", "tokenizer.json"}) && has_all(snapshot, weight_files(snapshot))) {
        return snapshot;
      }
    }
    return {};
  }

  std::string download_gguf(const std::vector<std::string>& models, std::string_view quant) {
    const std::string chosen = choose_model(models, quant);
    if (chosen.empty()) fail("{} has no {} model; it has {}", cache_.name(), gguf::quote(quant), list_quants(models));
    // The side file goes first, since a model whose own parts are in the cache counts as complete.
    std::vector<std::string> files = model::choose_draft_files(chosen, remote().files());
    files.resize(std::min<size_t>(files.size(), 1));
    std::ranges::copy(parts_of(chosen), std::back_inserter(files));
    const fs::path snapshot = remote().download(files);
    if (quant.empty()) write_note(default_note(), chosen);
    return snapshot / chosen;
  }

  std::string import(std::string_view quant) {
    if (!can_import_as(quant)) {
      fail("{} has no GGUF files, and a checkpoint converts to {}, not to {}", cache_.name(), kImportTypeNames,
           gguf::quote(quant));
    }
    return import_once(checkpoint(), type_from_name(quant).value_or(Type::kQ8_0), cache_.own_folder(), progress_);
  }

  Settings settings_;
  ProgressCallback progress_;
  CachedRepository cache_;
  std::optional<RemoteRepository> remote_;
};

}  // namespace

std::string fetch_model(std::string_view reference, const Settings& settings, const ProgressCallback& progress) {
  const size_t colon = std::min(reference.find(':'), reference.size());
  const std::string_view quant = reference.substr(std::min(colon + 1, reference.size()));
  return naming_file_errors([&] { return Repository(reference.substr(0, colon), settings, progress).model(quant); });
}

std::string fetch_checkpoint(std::string_view repository, const Settings& settings, const ProgressCallback& progress) {
  return naming_file_errors([&] { return Repository(repository, settings, progress).checkpoint(); });
}

std::string import_checkpoint(const std::string& folder, Type type, const Settings& settings,
                              const ProgressCallback& progress) {
  return naming_file_errors([&] {
    const fs::path source = fs::canonical(folder);
    const std::string place = Digest::sha256().add(source.native()).finish().substr(0, kFingerprintDigits);
    const fs::path destination = fs::path(settings.import_folder) / str("{}-{}", checkpoint_name(source), place);
    return import_once(source, type, destination, progress);
  });
}

}  // namespace basalt::hub
