#include "io/hub/cache.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <random>

#include "io/files.hpp"
#include "io/hub/listing.hpp"
#include "kernels/handle.hpp"

namespace dpo {
namespace fs = std::filesystem;

namespace {

using Descriptor = Handle<int, close, -1>;

std::string folder_name(const Repository& repository) {
  std::string folder = fmt::format("{}--", repository.kind.plural);
  for (const char letter : repository.name) folder += letter == '/' ? "--" : std::string(1, letter);
  return folder;
}

/// A name beside `path` that no process on any node shares.
fs::path private_draft(const fs::path& path) {
  std::random_device random;
  return fmt::format("{}.{:08x}.incomplete", path.string(), random());
}

[[noreturn]] void fail_to_write(const fs::path& path) {
  throw fs::filesystem_error("write", path, std::error_code(errno, std::generic_category()));
}

/// Waits for the lock that huggingface_hub takes too. Empty on a file system without locks.
Descriptor lock(const fs::path& path) {
  fs::create_directories(path.parent_path());
  Descriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0664));
  while (flock(file.get(), LOCK_EX) != 0) {
    if (errno != EINTR) return {};
  }
  return file;
}

/// Without the flush, a crash could leave a blob with its final name and not its content.
void publish(const fs::path& draft, const fs::path& path) {
  const Descriptor file(open(draft.c_str(), O_RDONLY | O_CLOEXEC));
  if (fsync(file.get()) != 0) fail_to_write(draft);
  fs::rename(draft, path);
}

void replace_file(const fs::path& path, const std::string& text) {
  fs::create_directories(path.parent_path());
  const fs::path draft = private_draft(path);
  if (!(std::ofstream(draft) << text << std::flush)) fail_to_write(draft);
  publish(draft, path);
}

}  // namespace

CachedRepository::CachedRepository(const fs::path& cache, const Repository& repository)
    : root_(cache / folder_name(repository)) {}

bool CachedRepository::exists() const { return fs::is_directory(root_); }

fs::path CachedRepository::snapshot(const std::string& commit) const { return root_ / "snapshots" / commit; }

std::optional<std::string> CachedRepository::commit_of(const std::string& revision) const {
  std::string commit = revision;
  if (!is_commit_hash(commit)) std::ifstream(root_ / "refs" / revision) >> commit;
  return is_commit_hash(commit) ? std::optional(commit) : std::nullopt;
}

void CachedRepository::set_commit(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) != commit) replace_file(root_ / "refs" / revision, commit);
}

std::optional<Listing> CachedRepository::listing(const std::string& commit) const {
  const fs::path file = root_ / "trees" / (commit + ".json");
  return access(file.c_str(), R_OK) == 0 ? decode_listing(read_text(file)) : std::nullopt;
}

void CachedRepository::set_listing(const std::string& commit, const Listing& listing) const {
  replace_file(root_ / "trees" / (commit + ".json"), encode_listing(listing));
}

bool CachedRepository::is_known_absent(const std::string& commit, const std::string& file) const {
  return fs::exists(root_ / ".no_exist" / commit / file);
}

void CachedRepository::mark_absent(const std::string& commit, const std::string& file) const {
  std::error_code ignored;  // a mark only saves a request, and a shared cache may be read-only
  fs::create_directories(root_ / ".no_exist" / commit, ignored);
  const std::ofstream mark(root_ / ".no_exist" / commit / file);
}

void CachedRepository::add(const RemoteFile& file, const std::function<void(const fs::path&)>& complete) const {
  const fs::path blob = root_ / "blobs" / file.etag;
  const fs::path link = snapshot(file.commit) / file.name;
  fs::create_directories(blob.parent_path());
  fs::create_directories(link.parent_path());

  const Descriptor held = lock(root_.parent_path() / ".locks" / root_.filename() / (file.etag + ".lock"));
  if (!fs::exists(blob) || static_cast<std::int64_t>(fs::file_size(blob)) != file.size) {
    // Only the holder of the lock may go on with another process's draft.
    const fs::path draft = held.get() >= 0 ? fs::path(blob.string() + ".incomplete") : private_draft(blob);
    complete(draft);
    publish(draft, blob);
  }
  const fs::path new_link = private_draft(link);  // renaming replaces a dangling link in one step
  fs::create_symlink(blob.lexically_relative(link.parent_path()), new_link);
  fs::rename(new_link, link);
}

}  // namespace dpo
