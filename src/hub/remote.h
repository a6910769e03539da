#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "hub/cache.h"
#include "hub/http.h"

namespace basalt::hub {

// The main branch of a repository on the hub, as it was when the object was made.
class RemoteRepository {
 public:
  RemoteRepository(const Settings& settings, CachedRepository cache, ProgressCallback progress);

  std::vector<std::string> files() const;  // Sorted. Each is a plain relative path.

  // Brings these files into the cache, in order, and returns the folder of their snapshot. A file appears there only
  // once its checksum is right.
  std::filesystem::path download(std::span<const std::string> paths);

 private:
  struct File {
    std::string checksum;
    uint64_t size_bytes = 0;
  };

  void list_files();
  std::string get_text(const std::string& path);
  void check_space(std::span<const std::string> paths) const;
  void download_blob(const std::string& path, const File& file);
  // Returns after a pause if another attempt may succeed. Otherwise throws the reason.
  void recover(const HttpClient::Response& response, int failures, std::string_view subject) const;

  Settings settings_;
  CachedRepository cache_;
  ProgressCallback progress_;
  HttpClient client_;
  std::string commit_;
  std::map<std::string, File> files_;
};

}  // namespace basalt::hub
