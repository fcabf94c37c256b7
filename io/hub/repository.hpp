#pragma once

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace dpo {

/// The words in which a model's repository and a data set's differ.
struct RepositoryKind {
  std::string_view noun;        ///< in messages
  std::string_view plural;      ///< in the API's addresses and the cache's folder names
  std::string_view url_prefix;  ///< before the name in a file's address
};

inline constexpr RepositoryKind kModelRepository{"model", "models", ""};
inline constexpr RepositoryKind kDatasetRepository{"data set", "datasets", "datasets/"};

struct Repository {
  RepositoryKind kind;
  std::string name;      ///< OWNER/NAME
  std::string revision;  ///< a branch, a tag or a commit
};

struct RemoteFile {
  std::string name;
  std::string commit;
  std::string etag;  ///< a hash of the content; like `commit`, it is safe as a file name
  std::int64_t size = 0;
};

/// What huggingface_hub keeps of a file in a commit's listing. The last two are empty for a file held in Git itself.
struct ListedFile {
  std::int64_t size = 0;
  std::string blob_id;
  std::string lfs_sha256;
  std::string xet_hash;
};

/// By path from the repository's root.
using Listing = std::map<std::string, ListedFile>;

/// Why the Hub did not deliver, as a cause and a remedy. The caller adds the place, or falls back on the cache.
class HubFailure : public std::runtime_error {
 public:
  HubFailure(const std::string& cause, std::string advice) : std::runtime_error(cause), remedy(std::move(advice)) {}
  std::string remedy;
};

inline constexpr const char* kCheckEndpoint = "Check HF_ENDPOINT and any proxy, or give a local folder.";

inline bool is_commit_hash(const std::string& text) {
  return text.size() == 40 && text.find_first_not_of("0123456789abcdef") == std::string::npos;
}

}  // namespace dpo
