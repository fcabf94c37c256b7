// A checkpoint as its run's folder sees it: a name, and a manifest that says whose it is and which files it has.

#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "io/publish.hpp"
#include "src/run/identity.hpp"

namespace dpo {

inline constexpr const char* kManifest = "manifest.json";
inline constexpr std::int64_t kCheckpointVersion = 3;  ///< the highest that is read

std::filesystem::path checkpoint_folder(const std::filesystem::path& run, std::int64_t step);
/// The steps that have such a folder with a manifest or a shard in it, whole or not, newest first.
std::vector<std::int64_t> checkpoint_steps(const std::filesystem::path& run);
/// `folder` itself if it has a manifest; else its checkpoints, newest first.
std::vector<std::filesystem::path> checkpoints_at(const std::filesystem::path& folder);
bool has_checkpoint_name(const std::filesystem::path& path);

/// `json`, with its own checksum on the first line.
std::string manifest_text(const Json& json);
/// Throws InputError if a later release wrote it, and any other exception if it is not whole.
Json read_manifest(const std::filesystem::path& checkpoint);
/// Empty if the manifest cannot be read.
std::optional<RunIdentity> identity_of_checkpoint(const std::filesystem::path& checkpoint);

/// By name alone, since reading a checkpoint to remove it would double the cost of a save. The manifest is last.
Manifest files_of_checkpoint(const std::filesystem::path& checkpoint);

}  // namespace dpo
