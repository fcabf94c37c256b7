#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace dpo {

/// The whole file, less a UTF-8 byte-order mark. Throws InputError if it cannot be read.
std::string read_text(const std::filesystem::path& path);

/// Writes beside `path` and renames, so that a reader sees the old file or the new one, whole.
void write_atomically(const std::filesystem::path& path, std::string_view bytes);

}  // namespace dpo
