#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace dpo {

/// The whole file, less a UTF-8 byte-order mark. Throws InputError if it cannot be read.
std::string read_text(const std::filesystem::path& path);

/// Writes beside `path` and renames, so that a reader sees the old file or the new one, whole.
void write_atomically(const std::filesystem::path& path, std::string_view bytes);

/// Where this program's own caches live: `cache_dir` unless that is empty, else the user's cache folder, if any.
std::optional<std::filesystem::path> cache_root(const std::string& cache_dir);

}  // namespace dpo
