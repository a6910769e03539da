#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace basalt::hub {

// A running checksum, of either kind that the hub publishes.
class Digest {
 public:
  static constexpr size_t kSha256Digits = 64;
  static constexpr size_t kGitDigits = 40;

  static Digest sha256();
  static Digest git_blob(uint64_t size_bytes);

  Digest& add(std::string_view data);
  std::string finish();  // In hexadecimal.

 private:
  explicit Digest(const char* algorithm);

  std::shared_ptr<evp_md_ctx_st> context_;
};

}  // namespace basalt::hub
