#include "io/json.hpp"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "io/files.hpp"
#include "kernels/errors.hpp"

namespace dpo {

Json read_json_object(const std::filesystem::path& path) {
  try {
    Json json = Json::parse(read_text(path));
    if (json.is_object()) return json;
    throw InputError(
        fmt::format("{}: holds a JSON {}, not an object. Restore the file.", path.string(), json.type_name()));
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();
    throw InputError(fmt::format("{}: is not valid JSON ({}). Correct the file, or download it again.", path.string(),
                                 cause.substr(cause.find(']') + 2)));
  }
}

}  // namespace dpo
