#include <cstdlib>
#include <filesystem>

#include "hub/hub.h"
#include "hub/strings.h"

namespace basalt::hub {
namespace {

std::string variable(const char* name, const std::string& fallback = {}) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

std::string path_variable(const char* name, const std::string& fallback) {
  const std::string path = variable(name, fallback);
  return path == "~" || path.starts_with("~/") ? variable("HOME", ".") + path.substr(1) : path;
}

std::string trim(std::string_view text, std::string_view unwanted) {
  text.remove_prefix(std::min(text.find_first_not_of(unwanted), text.size()));
  return std::string(text.substr(0, text.find_last_not_of(unwanted) + 1));
}

}  // namespace

Settings Settings::from_environment() {
  const std::string home = path_variable("HF_HOME", variable("XDG_CACHE_HOME", "~/.cache") + "/huggingface");
  Settings settings;
  settings.endpoint = trim(variable("HF_ENDPOINT", "https://huggingface.co"), "/ ");
  settings.cache_folder = path_variable("HF_HUB_CACHE", variable("HUGGINGFACE_HUB_CACHE", home + "/hub"));
  settings.import_folder = path_variable("HF_ASSETS_CACHE", home + "/assets") + "/basalt";
  settings.certificates_file = variable("SSL_CERT_FILE");

  std::string token = variable("HF_TOKEN");
  const std::string token_path = path_variable("HF_TOKEN_PATH", home + "/token");
  if (std::error_code ignored; token.empty() && std::filesystem::exists(token_path, ignored)) {
    token = read_text_file(token_path);
  }
  settings.token = trim(token, " \t\r\n");

  const std::string offline = lower_case(variable("HF_HUB_OFFLINE"));
  settings.offline = offline == "1" || offline == "on" || offline == "yes" || offline == "true";
  return settings;
}

}  // namespace basalt::hub
