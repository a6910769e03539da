#include "hub/mock_hub.h"

#include <httplib.h>

#include <thread>
#include <utility>

#include "base/fail.h"
#include "hub/digest.h"
#include "hub/http.h"

namespace basalt::hub {
namespace {

constexpr size_t kFilesPerPage = 3;

bool is_large(const std::string& contents) { return contents.size() >= 10'000; }

class Server {
 public:
  explicit Server(const httplib::Server::Handler& handler) {
    server_.Get(".*", handler);
    server_.set_tcp_nodelay(true);
    server_.set_keep_alive_max_count(1);
    url_ = str("http://127.0.0.1:{}", server_.bind_to_any_port("127.0.0.1"));
    thread_ = std::jthread([this] { server_.listen_after_bind(); });
    server_.wait_until_ready();
  }
  ~Server() { server_.stop(); }

  const std::string& url() const { return url_; }

 private:
  httplib::Server server_;
  std::string url_;
  std::jthread thread_;
};

}  // namespace

struct MockHub::Servers {
  explicit Servers(MockHub& owner)
      : hub(owner),
        storage([this](const auto& request, auto& response) { answer_as_storage(request, response); }),
        front([this](const auto& request, auto& response) { answer_as_front(request, response); }) {}

  void record(const httplib::Request& request, bool is_redirected) const {
    const std::scoped_lock lock(hub.mutex_);
    hub.requests_.push_back(
        {is_redirected, request.path, request.get_header_value("Authorization"), request.get_header_value("Range")});
  }

  void answer_as_front(const httplib::Request& request, httplib::Response& response) const {
    record(request, false);
    const std::string commit(Digest::kGitDigits, hub.commit_digit);
    const std::string file_prefix = str("/owner/name/resolve/{}/", commit);
    if (hub.status != 200) {
      response.status = hub.status;
      response.body = "an explanation";
    } else if (request.path == "/api/models/owner/name/revision/main") {
      response.body = str(R"({{"sha": "{}"}})", commit);
    } else if (request.path == "/api/models/owner/name/tree/" + commit && request.has_param("recursive")) {
      const size_t first = request.has_param("cursor") ? std::stoul(request.get_param_value("cursor")) : 0;
      response.body = hub.list_page(first);
      if (const size_t next = first + kFilesPerPage; next < hub.files.size()) {  // A mirror leaves another host here.
        response.set_header("Link", str(R"(<{}/list?recursive=true&cursor={}>; rel="next")", storage.url(), next));
      }
    } else if (request.path.starts_with(file_prefix)) {
      const std::string name = request.path.substr(file_prefix.size());
      if (is_large(hub.files.at(name))) {
        response.set_redirect(str("{}/{}", storage.url(), escape_path(name)));
      } else {
        response.body = hub.files.at(name);
      }
    } else {
      response.status = 404;
    }
  }

  void answer_as_storage(const httplib::Request& request, httplib::Response& response) const {
    record(request, true);
    if (hub.num_downloads-- <= 0) {
      response.status = 503;
      return;
    }
    std::string contents = hub.files.at(request.path.substr(1));
    if (hub.corrupts) contents.back() ^= 1;
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): httplib has no setting for this.
    if (hub.ignores_ranges) const_cast<httplib::Request&>(request).ranges.clear();
    const auto send = [contents, limit = hub.drop_after](size_t offset, size_t size, httplib::DataSink& sink) {
      const bool is_dropped = limit != 0 && limit < size;
      return sink.write(&contents[offset], is_dropped ? limit : size) && !is_dropped;
    };
    response.set_content_provider(contents.size(), "application/octet-stream", send);
  }

  MockHub& hub;
  Server storage;
  Server front;
};

MockHub::MockHub() : servers_(std::make_unique<Servers>(*this)) {}

MockHub::~MockHub() = default;

std::string MockHub::endpoint() const { return servers_->front.url(); }

std::vector<MockHub::Request> MockHub::take_requests() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(requests_, {});
}

std::string MockHub::checksum(const std::string& contents) {
  return (is_large(contents) ? Digest::sha256() : Digest::git_blob(contents.size())).add(contents).finish();
}

std::string MockHub::list_page(size_t first) const {
  std::string page = R"([{"type": "directory", "path": "folder"})";
  size_t index = 0;
  for (const auto& [name, contents] : files) {
    if (index++ - first >= kFilesPerPage) continue;
    const std::string size = is_large(contents) && !claimed_size.empty() ? claimed_size : str("{}", contents.size());
    std::string facts = str(R"("oid": "{}", "size": {})", checksum(contents), size);
    if (is_large(contents)) facts = str(R"("oid": "of the pointer", "size": {}, "lfs": {{{}}})", size, facts);
    page += str(R"(, {{"type": "file", "path": "{}", {}}})", name, facts);
  }
  return page + "]";
}

}  // namespace basalt::hub
