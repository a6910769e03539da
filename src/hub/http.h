#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "hub/hub.h"

namespace basalt::hub {

// GET requests to the hub, over one connection that is kept open. Redirects are followed, and the token goes only to
// the endpoint's own host and port.
class HttpClient {
 public:
  // Receives the next piece of the body of a successful response. It may throw.
  using Sink = std::function<void(int status, std::string_view piece)>;

  struct Response {
    int status = 0;       // 0 if no answer came.
    std::string failure;  // Why the transfer broke off; empty if it did not.
  };

  explicit HttpClient(const Settings& settings);

  // `path` follows the endpoint, and is already escaped.
  Response get(const std::string& path, uint64_t first_byte, const Sink& sink);
  // Of the last response; empty if absent.
  std::string header(const char* name) const;

 private:
  std::string endpoint_;
  std::shared_ptr<void> handle_;
};

// Percent-encodes all but the unreserved characters and the slash.
std::string escape_path(std::string_view path);

}  // namespace basalt::hub
