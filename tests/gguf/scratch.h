#pragma once

// For tests that work on files.

#include <gmock/gmock.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

#include "basalt/error.h"
#include "gguf/files.h"

namespace basalt {

// A new folder that is deleted with the object. Its name has a space and an accent, as users' folders do.
class ScratchFolder {
 public:
  ScratchFolder() : path_(testing::TempDir() + "basalt é XXXXXX") { EXPECT_NE(mkdtemp(path_.data()), nullptr); }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::string& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

 private:
  std::string path_;
};

inline std::string contents_of(const std::string& path) { return std::string(gguf::MappedFile(path).text()); }

inline void save_file(const std::string& path, const std::string& contents) {
  std::filesystem::remove(path);  // Whoever has the old one mapped keeps it.
  std::ofstream(path, std::ios::binary) << contents;
}

// The message of the Error that the function throws, which must be one line.
inline std::string error_of(const std::function<void()>& function) {
  try {
    function();
  } catch (const Error& error) {
    EXPECT_THAT(error.what(), testing::Not(testing::HasSubstr("\n")));
    return error.what();
  }
  return "no error";
}

}  // namespace basalt
