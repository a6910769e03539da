#pragma once

// The two ways in which model files touch the disk.

#include <cstddef>
#include <cstdio>
#include <span>
#include <string>
#include <string_view>

namespace basalt::gguf {

// A whole file, mapped for reading.
class MappedFile {
 public:
  explicit MappedFile(const std::string& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return bytes_; }
  std::string_view text() const { return {reinterpret_cast<const char*>(bytes_.data()), bytes_.size()}; }

  // As the functions of Model with these names. A range that is not inside this file is ignored.
  void release_pages(std::span<const std::byte> range) const;
  void expect_random_reads(std::span<const std::byte> range) const;

 private:
  void advise(std::span<const std::byte> range, int advice) const;

  std::span<const std::byte> bytes_;
};

// A file that is written as "PATH.partial" and takes its name on `commit`. It is removed if destroyed before that; the
// leftover of a killed process is overwritten by the next attempt.
class PendingFile {
 public:
  explicit PendingFile(std::string path);
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;
  ~PendingFile();

  void write(std::span<const std::byte> data);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  void sync();    // Brings all the data to the disk, which is where a lack of space may first show.
  void commit();  // Syncs, then renames.

 private:
  std::string path_;
  std::string partial_path_;
  std::FILE* stream_ = nullptr;
  bool committed_ = false;
};

// Throws "cannot ACTION PATH: REASON", with the reason that errno holds.
[[noreturn]] void fail_on_file(std::string_view action, std::string_view path);

// Whether this is the note that Git leaves in place of a large file when Git LFS is not installed.
bool is_lfs_pointer(std::string_view contents);

}  // namespace basalt::gguf
