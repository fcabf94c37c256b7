#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>

namespace dpo {

/// Keeps key order, which reaches the text that a chat template writes.
using Json = nlohmann::ordered_json;

/// Throws InputError, with the line, unless the file holds one JSON object.
Json read_json_object(const std::filesystem::path& path);

}  // namespace dpo
