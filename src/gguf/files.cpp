#include "gguf/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <system_error>
#include <utility>

#include "base/fail.h"

namespace basalt::gguf {

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

void fail_on_file(std::string_view action, std::string_view path) {
  fail("cannot {} {}: {}", action, path, std::generic_category().message(errno));
}

MappedFile::MappedFile(const std::string& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (file.get() < 0 || fstat(file.get(), &status) != 0) fail_on_file("open", path);
  if (!S_ISREG(status.st_mode)) fail("{} is {}", path, S_ISDIR(status.st_mode) ? "a folder" : "not a regular file");
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return;
  void* address = mmap(nullptr, size, PROT_READ, MAP_SHARED, file.get(), 0);
  if (address == MAP_FAILED) fail_on_file("map", path);
  if (std::string_view(static_cast<const char*>(address), size).starts_with("version https://git-lfs")) {
    munmap(address, size);
    fail("{} is a Git LFS pointer; fetch the real file with `git lfs pull`", path);
  }
  bytes_ = {static_cast<std::byte*>(address), size};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

void MappedFile::advise(std::span<const std::byte> range, int advice) const {
  const size_t offset = reinterpret_cast<uintptr_t>(range.data()) - reinterpret_cast<uintptr_t>(bytes_.data());
  if (offset >= bytes_.size() || range.size() > bytes_.size() - offset) return;
  const size_t lead = offset % static_cast<size_t>(getpagesize());
  madvise(&bytes_[offset - lead], lead + range.size(), advice);
}

PendingFile::PendingFile(std::string path) : path_(std::move(path)), partial_path_(path_ + ".partial") {
  struct stat status{};
  if (stat(path_.c_str(), &status) == 0 && !S_ISREG(status.st_mode)) {
    fail("cannot write {}: it exists and is not a regular file", path_);
  }
  Descriptor file(open(partial_path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666));
  if (file.get() < 0) fail_on_file("write", path_);
  if (flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    fail("cannot write {}: another process is writing it", path_);
  }
  if (ftruncate(file.get(), 0) == 0) stream_ = fdopen(file.get(), "w");
  if (stream_ == nullptr) fail_on_file("write", path_);
  file.release();
}

PendingFile::~PendingFile() {
  if (!committed_) unlink(partial_path_.c_str());
  static_cast<void>(std::fclose(stream_));  // The data is synced or unwanted.
}

void PendingFile::write(std::span<const std::byte> data) {
  if (std::fwrite(data.data(), 1, data.size(), stream_) != data.size()) fail_on_file("write", path_);
}

void PendingFile::sync() {
  if (std::fflush(stream_) != 0 || fsync(fileno(stream_)) != 0) fail_on_file("write", path_);
}

void PendingFile::commit() {
  sync();
  if (std::rename(partial_path_.c_str(), path_.c_str()) != 0) fail_on_file("write", path_);
  committed_ = true;
}

}  // namespace basalt::gguf
