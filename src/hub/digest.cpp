#include "hub/digest.h"

#include <openssl/evp.h>

#include <array>

#include "base/fail.h"

namespace basalt::hub {

Digest::Digest(const char* algorithm) : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  if (!context_ || EVP_DigestInit(context_.get(), EVP_get_digestbyname(algorithm)) != 1) {
    fail("OpenSSL cannot compute {}", algorithm);
  }
}

Digest Digest::sha256() { return Digest("SHA256"); }

Digest Digest::git_blob(uint64_t size_bytes) { return Digest("SHA1").add(str("blob {}{}", size_bytes, '\0')); }

Digest& Digest::add(std::string_view data) {
  EVP_DigestUpdate(context_.get(), data.data(), data.size());
  return *this;
}

std::string Digest::finish() {
  std::array<unsigned char, EVP_MAX_MD_SIZE> bytes{};
  unsigned size = 0;
  EVP_DigestFinal(context_.get(), bytes.data(), &size);
  std::string digits;
  for (unsigned i = 0; i < size; ++i) digits += str("{:02x}", bytes[i]);
  return digits;
}

}  // namespace basalt::hub
