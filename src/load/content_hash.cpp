#include "src/load/content_hash.hpp"

#include <fmt/core.h>
#include <sys/stat.h>
#include <xxhash.h>

#include <fstream>
#include <future>
#include <set>

#include "io/files.hpp"
#include "io/publish.hpp"

namespace dpo {
namespace {

namespace fs = std::filesystem;

std::uint64_t hash_of(std::string_view bytes, std::uint64_t seed = 0) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

/// With the time of the last change, which no program can set back.
std::string stamp_of(const TensorFiles& files) {
  std::set<fs::path> paths;
  for (const std::string& name : files.names()) paths.insert(files.file_of(name));
  std::string facts;
  for (const fs::path& path : paths) {
    struct stat status {};
    stat(path.c_str(), &status);
    facts += fmt::format("{} {} {} {}.{}\n", fs::absolute(path).string(), status.st_ino, status.st_size,
                         status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
  }
  return fmt::format("{:016x}", hash_of(facts));
}

/// The sum of the hashes of every `readers`-th tensor, which is the same however they are divided.
std::uint64_t hash_share(const TensorFiles& files, std::size_t reader, std::size_t readers) {
  constexpr std::int64_t kPieceBytes = 1 << 20;
  const std::vector<std::string> names = files.names();
  std::string piece;
  std::uint64_t sum = 0;
  for (std::size_t index = reader; index < names.size(); index += readers) {
    const std::string& name = names[index];
    if (name.ends_with("inv_freq")) continue;  // never read
    std::uint64_t hash = hash_of(name);
    for (std::int64_t offset = 0, bytes = files.as_stored(name).bytes(); offset < bytes; offset += kPieceBytes) {
      piece.resize(std::min(kPieceBytes, bytes - offset));
      files.read(name, offset, std::as_writable_bytes(std::span(piece)));
      hash = hash_of(piece, hash);
    }
    sum += hash;
  }
  return sum;
}

std::uint64_t hash_all(const World& world, const TensorFiles& files) {
  const std::int64_t threads = world.min(world.threads());
  std::uint64_t mine = 0;
  world.together([&] {
    std::vector<std::future<std::uint64_t>> shares;
    for (std::int64_t thread = 0; thread < threads; ++thread) {
      shares.push_back(
          std::async(std::launch::async, hash_share, files, world.rank() * threads + thread, world.size() * threads));
    }
    for (auto& share : shares) mine += share.get();
  });
  std::uint64_t sum = 0;
  for (const std::string& digits : world.all_gather(std::to_string(mine))) sum += std::stoull(digits);
  return sum;
}

}  // namespace

std::uint64_t content_hash(const World& world, const TensorFiles& files, const std::optional<fs::path>& cache) {
  fs::path memo;
  std::string known;
  world.on_leader([&] {
    if (!cache) return;
    memo = *cache / "weights" / stamp_of(files);
    std::uint64_t check = 0;
    if (!(std::ifstream(memo) >> known >> check) || check != hash_of(known)) known.clear();
  });
  world.broadcast(known);
  if (!known.empty()) return std::stoull(known);
  const std::uint64_t hash = hash_all(world, files);
  world.on_leader([&] {
    if (!cache) return;
    try {
      fs::create_directories(memo.parent_path());
      discard_abandoned_drafts(memo.parent_path());
      write_atomically(memo, fmt::format("{} {}\n", hash, hash_of(std::to_string(hash))));
    } catch (const std::exception&) {  // it only saves time
    }
  });
  return hash;
}

}  // namespace dpo
