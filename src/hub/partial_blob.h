#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "gguf/files.h"
#include "hub/digest.h"
#include "hub/hub.h"

namespace basalt::hub {

// A blob on its way into the cache, as "CHECKSUM.incomplete". That file outlives a failure, and the next attempt goes
// on from its end. The caller holds the blob's lock.
class PartialBlob {
 public:
  // `path` is the final one, whose last part is the checksum. `name` is for people.
  PartialBlob(std::filesystem::path path, uint64_t total_bytes, std::string name, ProgressCallback progress);

  static uint64_t missing_bytes(const std::filesystem::path& path, uint64_t total_bytes);

  uint64_t size_bytes() const { return size_bytes_; }
  void append(std::string_view data);
  void clear();
  // Gives the file its final name if the checksum is right. Otherwise deletes it and throws.
  void commit();

 private:
  Digest new_digest() const;
  void account_for(std::string_view data, std::string_view activity, uint64_t goal_bytes);
  [[noreturn]] void discard(std::string_view reason) const;

  std::filesystem::path path_;
  uint64_t total_bytes_;
  std::string name_;
  ProgressCallback progress_;
  gguf::Descriptor file_;
  Digest digest_;
  uint64_t size_bytes_ = 0;
};

}  // namespace basalt::hub
