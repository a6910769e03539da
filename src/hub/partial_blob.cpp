#include "hub/partial_blob.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/fail.h"

namespace basalt::hub {
namespace fs = std::filesystem;
namespace {

std::string incomplete(const fs::path& path) { return path.native() + ".incomplete"; }

}  // namespace

uint64_t PartialBlob::missing_bytes(const fs::path& path, uint64_t total_bytes) {
  std::error_code absent;
  const uint64_t size = fs::file_size(incomplete(path), absent);
  return absent || size > total_bytes ? total_bytes : total_bytes - size;
}

PartialBlob::PartialBlob(fs::path path, uint64_t total_bytes, std::string name, ProgressCallback progress)
    : path_(std::move(path)),
      total_bytes_(total_bytes),
      name_(std::move(name)),
      progress_(std::move(progress)),
      file_(open(incomplete(path_).c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666)),
      digest_(new_digest()) {
  if (file_.get() < 0) gguf::fail_on_file("write", incomplete(path_));
  const uint64_t kept_bytes = total_bytes - missing_bytes(path_, total_bytes);
  if (kept_bytes == 0) clear();
  std::string buffer(size_t{1} << 20, '\0');
  while (size_bytes_ < kept_bytes) {
    const ssize_t size = read(file_.get(), buffer.data(), buffer.size());
    if (size <= 0) gguf::fail_on_file("read", incomplete(path_));
    account_for({buffer.data(), static_cast<size_t>(size)}, "Verifying", kept_bytes);
  }
}

Digest PartialBlob::new_digest() const {
  return path_.filename().native().size() == Digest::kGitDigits ? Digest::git_blob(total_bytes_) : Digest::sha256();
}

void PartialBlob::account_for(std::string_view data, std::string_view activity, uint64_t goal_bytes) {
  digest_.add(data);
  size_bytes_ += data.size();
  if (progress_) progress_({activity, name_, size_bytes_, goal_bytes});
}

void PartialBlob::append(std::string_view data) {
  if (data.size() > total_bytes_ - size_bytes_) discard("is longer than the hub's list says");
  while (!data.empty()) {
    const ssize_t size = write(file_.get(), data.data(), data.size());
    if (size < 0) gguf::fail_on_file(str("save {} in", name_), path_.parent_path().native());
    account_for(data.substr(0, size), "Downloading", total_bytes_);
    data.remove_prefix(size);
  }
}

void PartialBlob::clear() {
  if (ftruncate(file_.get(), 0) != 0) gguf::fail_on_file("write", incomplete(path_));
  digest_ = new_digest();
  size_bytes_ = 0;
}

void PartialBlob::commit() {
  if (digest_.finish() != path_.filename()) discard("has the wrong checksum");
  if (fsync(file_.get()) != 0) gguf::fail_on_file("write", incomplete(path_));
  fs::rename(incomplete(path_), path_);
}

void PartialBlob::discard(std::string_view reason) const {
  fs::remove(incomplete(path_));
  fail("the download of {} {}, and was deleted; run the command again", name_, reason);
}

}  // namespace basalt::hub
