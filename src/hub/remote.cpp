#include "hub/remote.h"

#include <unistd.h>

#include <algorithm>

#include "base/fail.h"
#include "gguf/metadata.h"
#include "hub/digest.h"
#include "hub/json.h"
#include "hub/partial_blob.h"
#include "hub/strings.h"

namespace basalt::hub {
namespace fs = std::filesystem;
namespace {

constexpr int kMaxFailures = 3;  // In a row, with no byte gained.
constexpr useconds_t kPauseMicroseconds = 200'000;
constexpr size_t kMaxListingBytes = size_t{32} << 20;
constexpr int kMaxListingPages = 100;  // Of 1,000 files.

bool stays_inside_folder(std::string_view path) {
  const std::string framed = str("/{}/", path);
  const auto has = [&](std::string_view part) { return framed.find(part) != std::string::npos; };
  const auto is_control = [](unsigned char letter) { return letter < 0x20 || letter == 0x7F; };
  return !has("//") && !has("/./") && !has("/../") && std::ranges::none_of(path, is_control);
}

bool is_hash(std::string_view text, size_t digits) { return text.size() == digits && is_word(text); }

// The query in `<URL?QUERY>; rel="next"`. The rest of the URL is dropped, so the token stays with the endpoint.
std::string next_page_query(std::string_view link) {
  const size_t end = link.find(">; rel=\"next\"");
  const size_t start = link.rfind('?', end);
  return end == std::string_view::npos || start == std::string_view::npos
             ? ""
             : std::string(link.substr(start, end - start));
}

}  // namespace

RemoteRepository::RemoteRepository(const Settings& settings, CachedRepository cache, ProgressCallback progress)
    : settings_(settings), cache_(std::move(cache)), progress_(std::move(progress)), client_(settings) {
  const std::string answer = get_text(str("/api/models/{}/revision/main", cache_.name()));
  const Json commit = Json::parse(answer, str("the hub's description of {}", cache_.name()))["sha"];
  commit_ = commit.string();
  if (!is_hash(commit_, Digest::kGitDigits)) commit.reject("it should be a commit");
  list_files();
}

void RemoteRepository::list_files() {
  std::string query = "?recursive=true";
  for (int page = 0; !query.empty(); ++page) {
    if (page == kMaxListingPages) fail("{} has more than {} pages of files", cache_.name(), kMaxListingPages);
    const std::string answer = get_text(str("/api/models/{}/tree/{}{}", cache_.name(), commit_, query));
    for (const Json& entry : Json::parse(answer, str("the hub's list of {}", cache_.name())).children()) {
      if (entry["type"].string() != "file") continue;
      const std::string path(entry["path"].string());
      if (!stays_inside_folder(path)) entry["path"].reject("it should be a plain path inside the repository");
      const Json contents = entry["lfs"].otherwise(entry);
      files_[path] = {std::string(contents["oid"].string()), static_cast<uint64_t>(contents["size"].natural())};
    }
    query = next_page_query(client_.header("Link"));
  }
}

std::vector<std::string> RemoteRepository::files() const {
  std::vector<std::string> paths;
  paths.reserve(files_.size());
  for (const auto& [path, file] : files_) paths.push_back(path);
  return paths;
}

std::string RemoteRepository::get_text(const std::string& path) {
  for (int failures = 1;; ++failures) {
    std::string text;
    const HttpClient::Response response = client_.get(path, 0, [&](int /*status*/, std::string_view piece) {
      text += piece;
      if (text.size() > kMaxListingBytes) fail("the hub's answer about {} is too long", cache_.name());
    });
    if (response.status == 200 && response.failure.empty()) return text;
    recover(response, failures, cache_.name());
  }
}

void RemoteRepository::recover(const HttpClient::Response& response, int failures, std::string_view subject) const {
  const int status = response.status;
  const std::string page = str("{}/{}", settings_.endpoint, cache_.name());
  // Without a token, the hub does not tell a private repository from a missing one.
  if (status == 401 && settings_.token.empty()) {
    fail("{} does not exist, or is private or gated (HTTP 401); check the name, or set HF_TOKEN", subject);
  }
  if (status == 401) fail("the hub refused the token for {} (HTTP 401); check HF_TOKEN", subject);
  if (status == 403) fail("access to {} is forbidden (HTTP 403); if it is gated, ask at {}", subject, page);
  if (status == 404) fail("{} was not found at {} (HTTP 404); check the name", subject, settings_.endpoint);
  if (status == 429) fail("the hub is limiting requests (HTTP 429); wait a few minutes, or set HF_TOKEN");

  const bool is_transient = status >= 500 || status / 100 == 2 || !response.failure.empty();
  if (is_transient && failures < kMaxFailures) {
    usleep(kPauseMicroseconds * failures * failures);
    return;
  }
  const std::string reason = response.failure.empty() ? str("HTTP {}", status) : response.failure;
  if (status / 100 != 2) fail("cannot get {} from {}: {}", subject, settings_.endpoint, reason);
  fail("the download of {} broke off ({}); run the command again to resume it", subject, reason);
}

void RemoteRepository::check_space(std::span<const std::string> paths) const {
  double needed_bytes = 0;
  for (const std::string& path : paths) {
    const File& file = files_.at(path);
    const fs::path blob = cache_.blob(file.checksum);
    if (!fs::exists(blob)) needed_bytes += static_cast<double>(PartialBlob::missing_bytes(blob, file.size_bytes));
  }
  fs::create_directories(cache_.blob(""));
  const auto free_bytes = static_cast<double>(fs::space(cache_.blob("")).available);
  if (needed_bytes > free_bytes) {
    fail("{} needs {:.2f} GB of disk space, but {} has {:.2f} GB free; HF_HOME moves the cache", cache_.name(),
         needed_bytes / 1e9, settings_.cache_folder, free_bytes / 1e9);
  }
}

fs::path RemoteRepository::download(std::span<const std::string> paths) {
  for (const std::string& path : paths) {
    const auto entry = files_.find(path);
    if (entry == files_.end()) fail("{} lacks the file {}", cache_.name(), gguf::quote(path));
    const std::string& checksum = entry->second.checksum;
    if (!is_hash(checksum, Digest::kSha256Digits) && !is_hash(checksum, Digest::kGitDigits)) {
      fail("the hub gives no checksum for {}; if {} is gated, ask for access and set HF_TOKEN", path, cache_.name());
    }
  }
  check_space(paths);
  for (const std::string& path : paths) {
    const File& file = files_.at(path);
    const FileLock lock(cache_.blob_lock(file.checksum), path, progress_);
    if (!fs::exists(cache_.blob(file.checksum))) download_blob(path, file);
    cache_.link(commit_, path, file.checksum);
  }
  cache_.set_main(commit_);
  return cache_.snapshot(commit_);
}

void RemoteRepository::download_blob(const std::string& path, const File& file) {
  const std::string name = fs::path(path).filename();
  const std::string url = str("/{}/resolve/{}/{}", cache_.name(), commit_, escape_path(path));
  PartialBlob blob(cache_.blob(file.checksum), file.size_bytes, name, progress_);
  uint64_t furthest = blob.size_bytes();
  int failures = 0;
  while (blob.size_bytes() < file.size_bytes) {
    bool is_first_piece = true;
    const HttpClient::Response response = client_.get(url, blob.size_bytes(), [&](int status, std::string_view piece) {
      if (is_first_piece && status != 206) blob.clear();  // The server ignored the range.
      is_first_piece = false;
      blob.append(piece);
    });
    failures = blob.size_bytes() > furthest ? 0 : failures + 1;
    furthest = std::max(furthest, blob.size_bytes());
    if (blob.size_bytes() < file.size_bytes) recover(response, failures, str("{}/{}", cache_.name(), path));
  }
  blob.commit();
}

}  // namespace basalt::hub
