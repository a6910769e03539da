#pragma once

// How model files touch the disk.

#include <cstddef>
#include <cstdio>
#include <span>
#include <string>
#include <string_view>

namespace basalt::gguf {

// Owns what `open` returned, which may be -1.
class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  int get() const { return number_; }
  void release() { number_ = -1; }

 private:
  int number_;
};

// A whole file, mapped for reading.
class MappedFile {
 public:
  // Throws if the file is only the note that Git leaves in its place when Git LFS is not installed.
  explicit MappedFile(const std::string& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return bytes_; }
  std::string_view text() const { return {reinterpret_cast<const char*>(bytes_.data()), bytes_.size()}; }

  // Calls madvise on the pages that the range touches. A range that is not inside this file is ignored.
  void advise(std::span<const std::byte> range, int advice) const;

 private:
  std::span<std::byte> bytes_;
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

}  // namespace basalt::gguf
