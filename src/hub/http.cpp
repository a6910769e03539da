#include "hub/http.h"

#include <curl/curl.h>

#include <exception>
#include <new>

#include "base/fail.h"
#include "gguf/metadata.h"
#include "hub/strings.h"

namespace basalt::hub {
namespace {

constexpr long kConnectSeconds = 15;
constexpr long kStallSeconds = 60;
constexpr long kBufferBytes = 1 << 20;

int status_of(CURL* handle) {
  long status = 0;
  curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &status);
  return static_cast<int>(status);
}

struct Transfer {
  CURL* handle;
  const HttpClient::Sink* sink;
  std::exception_ptr exception = nullptr;  // It must not pass through libcurl.
};

size_t receive(const char* data, size_t /*unit*/, size_t size, Transfer* transfer) {
  const int status = status_of(transfer->handle);
  if (status / 100 != 2) return CURL_WRITEFUNC_ERROR;
  try {
    (*transfer->sink)(status, {data, size});
    return size;
  } catch (...) {
    transfer->exception = std::current_exception();
    return CURL_WRITEFUNC_ERROR;
  }
}

}  // namespace

HttpClient::HttpClient(const Settings& settings)
    : endpoint_(settings.endpoint), handle_(curl_easy_init(), curl_easy_cleanup) {
  if (!handle_) throw std::bad_alloc();
  const bool is_plain = endpoint_.starts_with("http://");
  if (!is_plain && !endpoint_.starts_with("https://")) {
    fail("HF_ENDPOINT is {}, but it should begin with https://", gguf::quote(endpoint_));
  }
  CURL* handle = handle_.get();
  curl_easy_setopt(handle, CURLOPT_PROTOCOLS_STR, is_plain ? "http,https" : "https");
  curl_easy_setopt(handle, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(handle, CURLOPT_USERAGENT, "basalt");
  curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, kStallSeconds);
  curl_easy_setopt(handle, CURLOPT_BUFFERSIZE, kBufferBytes);
  curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, receive);
  if (!settings.certificates_file.empty()) curl_easy_setopt(handle, CURLOPT_CAINFO, settings.certificates_file.c_str());
  if (!settings.token.empty()) {
    if (!is_word(settings.token, "-._~+/=")) fail("the Hugging Face token holds a character that no token has");
    curl_easy_setopt(handle, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(handle, CURLOPT_XOAUTH2_BEARER, settings.token.c_str());
  }
}

HttpClient::Response HttpClient::get(const std::string& path, uint64_t first_byte, const Sink& sink) {
  CURL* handle = handle_.get();
  Transfer transfer{handle, &sink};
  curl_easy_setopt(handle, CURLOPT_URL, (endpoint_ + path).c_str());
  curl_easy_setopt(handle, CURLOPT_RANGE, first_byte > 0 ? str("{}-", first_byte).c_str() : nullptr);
  curl_easy_setopt(handle, CURLOPT_WRITEDATA, &transfer);
  const CURLcode code = curl_easy_perform(handle);
  if (transfer.exception) std::rethrow_exception(transfer.exception);
  return {status_of(handle), code == CURLE_OK || code == CURLE_WRITE_ERROR ? "" : curl_easy_strerror(code)};
}

std::string HttpClient::header(const char* name) const {
  curl_header* found = nullptr;
  return curl_easy_header(handle_.get(), name, 0, CURLH_HEADER, -1, &found) == CURLHE_OK ? found->value : "";
}

std::string escape_path(std::string_view path) {
  std::string escaped;
  for (const char letter : path) {
    escaped += is_word({&letter, 1}, "-._~/") ? std::string(1, letter) : str("%{:02X}", letter & 0xFF);
  }
  return escaped;
}

}  // namespace basalt::hub
