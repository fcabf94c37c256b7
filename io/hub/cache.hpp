#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "io/hub/repository.hpp"

namespace dpo {

/// One repository's part of the cache, in huggingface_hub's layout (a data set's starts with `datasets--`):
///
///     models--OWNER--NAME/refs/REVISION           the commit that a branch or tag last named
///                        /blobs/ETAG              contents
///                        /snapshots/COMMIT/FILE   links to blobs
///                        /trees/COMMIT.json       the list of a commit's files
///                        /.no_exist/COMMIT/FILE   marks for files that the Hub does not have
class CachedRepository {
 public:
  CachedRepository(const std::filesystem::path& cache, const Repository& repository);

  [[nodiscard]] bool exists() const;
  [[nodiscard]] std::filesystem::path snapshot(const std::string& commit) const;

  [[nodiscard]] std::optional<std::string> commit_of(const std::string& revision) const;
  void set_commit(const std::string& revision, const std::string& commit) const;

  [[nodiscard]] std::optional<Listing> listing(const std::string& commit) const;
  void set_listing(const std::string& commit, const Listing& listing) const;

  [[nodiscard]] bool is_known_absent(const std::string& commit, const std::string& file) const;
  void mark_absent(const std::string& commit, const std::string& file) const;

  /// Links `file` into its snapshot. Unless its blob is there, `complete` is first given a draft to fill, which may
  /// hold the start of an interrupted download. Processes that ask for the same blob take turns.
  void add(const RemoteFile& file, const std::function<void(const std::filesystem::path&)>& complete) const;

 private:
  std::filesystem::path root_;
};

}  // namespace dpo
