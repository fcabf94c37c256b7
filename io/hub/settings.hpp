#pragma once

#include <chrono>
#include <filesystem>
#include <string>

namespace dpo {

/// What huggingface_hub's environment variables say.
struct HubSettings {
  std::filesystem::path cache;
  std::string endpoint;      ///< with no slash at the end
  std::string token;         ///< empty for none
  std::string certificates;  ///< a file of trusted authorities; empty for the system's
  bool offline = false;
  bool quiet = false;
  std::chrono::seconds metadata_timeout{};  ///< of silence; so is the next
  std::chrono::seconds download_timeout{};
  std::chrono::milliseconds first_retry{500};  ///< doubles with each further failure

  /// `cache_dir`, unless empty, wins over the variables that place the cache.
  static HubSettings from_environment(const std::string& cache_dir);
};

/// Replaces a leading "~/", which no shell has seen in a value from a file.
std::filesystem::path expand_home(const std::string& path);

}  // namespace dpo
