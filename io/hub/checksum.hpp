#pragma once

#include <filesystem>
#include <string>

namespace dpo {

/// False if `etag` is a hash and `file` has another. The Hub's tags are the SHA-256 of a large file and Git's SHA-1 of
/// a small one; a mirror's tag of any other length says nothing about the content.
bool agrees_with_tag(const std::filesystem::path& file, const std::string& etag);

}  // namespace dpo
