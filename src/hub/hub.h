#pragma once

// Getting a GGUF file: from the Hugging Face hub, or by converting a safetensors checkpoint.

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "basalt/type.h"

namespace basalt::hub {

struct Progress {
  std::string_view activity;  // "Downloading", "Verifying", "Converting", or "Waiting for" another process.
  std::string_view file;
  uint64_t done_bytes = 0;  // A resumed download starts above zero.
  uint64_t total_bytes = 0;
};

// Called often, on the calling thread, and with done_bytes == total_bytes when work on a file ends. It may be
// empty. It may throw to cancel: the exception reaches the caller, and a download can be resumed.
using ProgressCallback = std::function<void(const Progress&)>;

struct Settings {
  std::string endpoint;
  std::string cache_folder;
  std::string import_folder;  // For the conversions of checkpoints that do not come from the hub.
  std::string token;
  std::string certificates_file;  // Empty for libcurl's own.
  bool offline = false;

  // Reads HF_ENDPOINT, HF_HOME, HF_HUB_CACHE, HF_TOKEN, the token file and HF_HUB_OFFLINE as huggingface_hub does.
  static Settings from_environment();
};

// Returns the path of a GGUF file for "OWNER/NAME" or "OWNER/NAME:QUANT". A model that is in the cache needs no
// network. A repository with no GGUF files is taken as a checkpoint and imported; QUANT is then the type to convert to.
// A side file with an MTP layer is downloaded too.
std::string fetch_model(std::string_view reference, const Settings& settings, const ProgressCallback& progress);

// Returns the folder of the safetensors checkpoint "OWNER/NAME", downloading what the cache lacks.
std::string fetch_checkpoint(std::string_view repository, const Settings& settings, const ProgressCallback& progress);

// Writes a checkpoint folder as one GGUF file, with its matrices in Q8_0, F16, BF16 or F32.
void convert(const std::string& folder, const std::string& output_path, Type type, const ProgressCallback& progress);

// Returns the path of a checkpoint folder's conversion in the cache, converting if its files are new or changed.
std::string import_checkpoint(const std::string& folder, Type type, const Settings& settings,
                              const ProgressCallback& progress);

}  // namespace basalt::hub
