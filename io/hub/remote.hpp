#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "io/hub/http.hpp"
#include "io/hub/settings.hpp"

namespace dpo {

/// Why the Hub did not deliver, as a cause and a remedy. The caller adds the place, or falls back on the cache.
class HubFailure : public std::runtime_error {
 public:
  HubFailure(const std::string& cause, std::string advice) : std::runtime_error(cause), remedy(std::move(advice)) {}
  std::string remedy;
};

struct RemoteFile {
  std::string name;
  std::string commit;
  std::string etag;  ///< a hash of the content; like `commit`, it is safe as a file name
  std::int64_t size = 0;
};

struct Lookup {
  std::optional<RemoteFile> file;
  bool never_there = false;  ///< the Hub itself says so; a mirror's bare 404 may not last
};

/// A repository on the Hub. Retries what may pass, and then throws HubFailure.
class RemoteRepository {
 public:
  RemoteRepository(HubSettings settings, std::string name);

  /// `patient` is false where a cached copy makes retries not worth their time.
  Lookup find(const std::string& revision, const std::string& file, bool patient = true);
  /// Completes `draft`, which may hold the start of the file already.
  void download(const RemoteFile& file, const std::filesystem::path& draft);

 private:
  [[nodiscard]] std::string url_of(const std::string& revision, const std::string& file) const;
  HttpResponse follow(HttpRequest request);
  [[noreturn]] void fail(const HttpResponse& response, const std::string& file) const;
  void wait_after(int failures) const;

  HubSettings settings_;
  std::string name_;
  HttpSession session_;
};

bool is_commit_hash(const std::string& text);

}  // namespace dpo
