#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "io/hub/cache.hpp"
#include "io/hub/remote.hpp"

namespace dpo {

/// One commit's files in the cache. With a `remote`, what is asked for and missing is downloaded.
class Snapshot {
 public:
  Snapshot(const CachedRepository& cached, RemoteRepository* remote, std::string commit);

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  /// False if the file is not to be had. Asks by name, so it needs no listing, which mirrors may lack.
  bool fetch(const std::string& name);
  /// Empty if there is no remote and the cache has kept none.
  std::optional<Listing> listing();

 private:
  const CachedRepository& cached_;
  RemoteRepository* remote_;
  std::string commit_;
  std::filesystem::path folder_;
};

/// Asks the Hub which commit the revision names. `patient` is as in RemoteRepository::find.
using CommitFinder = std::function<std::string(RemoteRepository&, bool patient)>;
/// Fetches what its caller needs, and throws HubFailure if that is not all there.
using SnapshotFiller = std::function<void(Snapshot&)>;

/// The folder of the revision's current snapshot, filled; or, where the Hub is out of reach, of a cached one that
/// satisfies `fill`. The last call of `fill` is on the snapshot that is returned. Throws InputError if there is none.
std::filesystem::path fill_snapshot(const Repository& repository, const HubSettings& settings,
                                    const CommitFinder& find_commit, const SnapshotFiller& fill);

/// The folder that `name` is, if it is one. Throws InputError if it is a file.
std::optional<std::filesystem::path> local_folder(const RepositoryKind& kind, const std::string& name);

}  // namespace dpo
