#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace basalt::hub {

// A hub with the one repository "owner/name", on the loopback interface. Like the real one, it lists files in pages,
// keeps small files in Git, and redirects the large ones to a second server.
class MockHub {
 public:
  struct Request {
    bool is_redirected = false;
    std::string path;
    std::string authorization;
    std::string range;
  };

  // Change these only while no request is under way.
  std::map<std::string, std::string> files;
  char commit_digit = 'a';
  int status = 200;          // Any other is the answer to every request.
  size_t drop_after = 0;     // If not 0, the connection closes after so many bytes of a large file.
  int num_downloads = 1000;  // Further requests for large files get a 503.
  bool ignores_ranges = false;
  bool corrupts = false;
  std::string claimed_size;  // Of every large file, in place of the true one.

  MockHub();
  ~MockHub();

  std::string endpoint() const;
  std::vector<Request> take_requests();  // Those since the last call.

  static std::string checksum(const std::string& contents);

 private:
  struct Servers;

  std::string list_page(size_t first) const;

  std::mutex mutex_;
  std::vector<Request> requests_;
  std::unique_ptr<Servers> servers_;
};

}  // namespace basalt::hub
