#include "io/hub/settings.hpp"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <fstream>
#include <initializer_list>

namespace dpo {
namespace fs = std::filesystem;

namespace {

/// The value of the first of these variables that has one.
std::string variable(std::initializer_list<const char*> names, const std::string& fallback = "") {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return fallback;
}

bool is_true(std::string value) {
  for (char& letter : value) letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  return value == "1" || value == "ON" || value == "YES" || value == "TRUE";
}

std::chrono::seconds timeout(const char* name) {
  const long seconds = std::strtol(variable({name}).c_str(), nullptr, 10);
  return std::chrono::seconds(seconds > 0 ? std::min(seconds, 3600L) : 10);
}

std::string read_token(const fs::path& home) {
  if (is_true(variable({"HF_HUB_DISABLE_IMPLICIT_TOKEN"}))) return "";
  std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  if (token.empty()) std::ifstream(expand_home(variable({"HF_TOKEN_PATH"}, home / "token"))) >> token;
  // Line ends and a byte-order mark come from editors, and would break the request's header.
  std::erase_if(token, [](unsigned char letter) { return letter <= ' ' || letter > '~'; });
  return token;
}

}  // namespace

fs::path expand_home(const std::string& path) {
  if (path != "~" && !path.starts_with("~/")) return path;
  const passwd* user = getpwuid(getuid());
  return variable({"HOME"}, user != nullptr ? user->pw_dir : "~") + path.substr(1);
}

HubSettings HubSettings::from_environment(const std::string& cache_dir) {
  const fs::path home = expand_home(variable({"HF_HOME"}, variable({"XDG_CACHE_HOME"}, "~/.cache") + "/huggingface"));
  const std::string cache = variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub");
  std::string endpoint = variable({"HF_ENDPOINT"}, "https://huggingface.co");
  endpoint.erase(endpoint.find_last_not_of('/') + 1);
  return {.cache = expand_home(cache_dir.empty() ? cache : cache_dir),
          .endpoint = endpoint,
          .token = read_token(home),
          .certificates = variable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}),
          .offline = is_true(variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"})),
          .quiet = is_true(variable({"HF_HUB_DISABLE_PROGRESS_BARS"})),
          .metadata_timeout = timeout("HF_HUB_ETAG_TIMEOUT"),
          .download_timeout = timeout("HF_HUB_DOWNLOAD_TIMEOUT")};
}

}  // namespace dpo
