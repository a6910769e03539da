#include "hub/cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/fail.h"
#include "gguf/metadata.h"
#include "hub/strings.h"

namespace basalt::hub {
namespace fs = std::filesystem;
namespace {

int open_lock_file(const fs::path& path) {
  fs::create_directories(path.parent_path());
  return open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
}

}  // namespace

FileLock::FileLock(const fs::path& path, std::string_view subject, const ProgressCallback& progress)
    : file_(open_lock_file(path)) {
  constexpr useconds_t kPollMicroseconds = 100'000;
  if (file_.get() < 0) gguf::fail_on_file("open", path.native());
  while (flock(file_.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) gguf::fail_on_file("lock", path.native());
    if (progress) progress({"Waiting for", subject, 0, 1});
    usleep(kPollMicroseconds);
  }
}

CachedRepository::CachedRepository(const Settings& settings, std::string_view name) : name_(name) {
  const size_t slash = name.find('/');
  const std::string_view owner = name.substr(0, slash);
  const std::string_view model = slash == std::string_view::npos ? "" : name.substr(slash + 1);
  const auto is_part = [](std::string_view part) { return is_word(part, "-._") && !part.starts_with('.'); };
  if (!is_part(owner) || !is_part(model)) fail("{} is not a repository; write OWNER/NAME", gguf::quote(name));
  folder_ = fs::path(settings.cache_folder) / str("models--{}--{}", owner, model);
}

fs::path CachedRepository::blob_lock(std::string_view checksum) const {
  return folder_.parent_path() / ".locks" / folder_.filename() / str("{}.lock", checksum);
}

std::vector<fs::path> CachedRepository::snapshots() const {
  std::error_code absent;
  std::vector<fs::path> folders(fs::directory_iterator(folder_ / "snapshots", absent), fs::directory_iterator());
  std::erase_if(folders, [](const fs::path& folder) { return !fs::is_directory(folder); });
  const auto main = std::ranges::find(folders, snapshot(read_note(folder_ / "refs/main")));
  if (main != folders.end()) main->swap(folders.front());
  return folders;
}

void CachedRepository::link(std::string_view commit, const std::string& path, std::string_view checksum) const {
  const fs::path link = snapshot(commit) / path;
  if (fs::exists(link)) return;
  fs::create_directories(link.parent_path());
  fs::remove(link);  // It may be there, and lead nowhere.
  fs::create_symlink(blob(checksum).lexically_relative(link.parent_path()), link);
}

void CachedRepository::set_main(std::string_view commit) const { write_note(folder_ / "refs/main", commit); }

std::vector<std::string> files_under(const fs::path& folder) {
  std::vector<std::string> paths;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) paths.push_back(entry.path().lexically_relative(folder));
  }
  std::ranges::sort(paths);
  return paths;
}

std::string read_note(const fs::path& path) { return fs::exists(path) ? read_text_file(path) : ""; }

void write_note(const fs::path& path, std::string_view text) {
  if (read_note(path) == text) return;
  fs::create_directories(path.parent_path());
  gguf::PendingFile file(path);
  file.write(text);
  file.commit();
}

}  // namespace basalt::hub
