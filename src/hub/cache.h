#pragma once

// A repository's folder in the cache that huggingface_hub and other programs share:
//
//     models--OWNER--NAME/blobs/CHECKSUM                 a file's contents
//     models--OWNER--NAME/snapshots/COMMIT/PATH          a relative link to its blob
//     models--OWNER--NAME/refs/main                      the commit last seen
//     .locks/models--OWNER--NAME/CHECKSUM.lock           held while the blob is written

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "gguf/files.h"
#include "hub/hub.h"

namespace basalt::hub {

// Holds an exclusive lock on a file, which it makes if need be. While it waits it reports that it does.
class FileLock {
 public:
  FileLock(const std::filesystem::path& path, std::string_view subject, const ProgressCallback& progress);

 private:
  gguf::Descriptor file_;
};

class CachedRepository {
 public:
  // Throws unless `name` is a well-formed OWNER/NAME.
  CachedRepository(const Settings& settings, std::string_view name);

  const std::string& name() const { return name_; }
  std::filesystem::path blob(std::string_view checksum) const { return folder_ / "blobs" / checksum; }
  std::filesystem::path blob_lock(std::string_view checksum) const;
  std::filesystem::path snapshot(std::string_view commit) const { return folder_ / "snapshots" / commit; }
  // For what only Basalt keeps. Deleting the repository from the cache deletes this too.
  std::filesystem::path own_folder() const { return folder_ / "basalt"; }

  std::vector<std::filesystem::path> snapshots() const;  // That of the main branch first.
  void link(std::string_view commit, const std::string& path, std::string_view checksum) const;
  void set_main(std::string_view commit) const;

 private:
  std::string name_;
  std::filesystem::path folder_;
};

// The files in a folder and below it, as sorted relative paths. A link counts if it leads to a file.
std::vector<std::string> files_under(const std::filesystem::path& folder);

// A file of one line, which is replaced atomically. A missing one reads as empty.
std::string read_note(const std::filesystem::path& path);
void write_note(const std::filesystem::path& path, std::string_view text);

}  // namespace basalt::hub
