#include "io/hub/dataset_card.hpp"

#include <fmt/core.h>
#include <yaml-cpp/yaml.h>

#include <sstream>

#include "io/files.hpp"
#include "kernels/errors.hpp"

namespace dpo {
namespace fs = std::filesystem;

namespace {

constexpr std::size_t kLargestCard = 8 << 20;
constexpr std::size_t kMostPatternBytes = 32 << 20;  // YAML's aliases can multiply a short text

/// What stands between a README's first two "---" lines, with its lines' numbers kept. Empty if there is none.
std::string front_matter(const std::string& readme) {
  std::istringstream lines(readme);
  std::string yaml;
  bool inside = false;
  for (std::string line; std::getline(lines, line);) {
    line.erase(line.find_last_not_of(" \t\r") + 1);
    const bool fence = line == "---";
    if (fence && inside) return yaml;
    if (!fence && !inside && !line.empty()) break;
    inside = inside || fence;
    yaml += fence ? "\n" : line + "\n";
  }
  return "";
}

bool is_given(const YAML::Node& node) { return node.IsDefined() && !node.IsNull(); }

class ConfigsReader {
 public:
  std::vector<DatasetConfig> configs(const YAML::Node& list) {
    if (!list.IsSequence()) throw YAML::Exception(list.Mark(), "'configs' is not a list");
    std::vector<DatasetConfig> all;
    for (const YAML::Node& entry : list) {
      if (!entry.IsMap() || !is_given(entry["config_name"])) {
        throw YAML::Exception(entry.Mark(), "an entry of 'configs' has no config_name");
      }
      DatasetConfig& config = all.emplace_back();
      config.name = text(entry["config_name"]);
      config.is_default = config.name == "default" || (is_given(entry["default"]) && entry["default"].as<bool>());
      if (is_given(entry["data_dir"])) config.data_dir = text(entry["data_dir"]);
      if (is_given(entry["data_files"])) config.splits = splits(entry["data_files"]);
    }
    return all;
  }

 private:
  std::vector<SplitPatterns> splits(const YAML::Node& files) {
    if (!files.IsSequence() || files.size() == 0 || !files[0].IsMap()) return {{"train", patterns(files)}};
    std::vector<SplitPatterns> all;
    for (const YAML::Node& entry : files) {
      if (!entry.IsMap() || !is_given(entry["split"]) || !is_given(entry["path"])) {
        throw YAML::Exception(entry.Mark(), "an entry of 'data_files' lacks its split or its path");
      }
      all.push_back({text(entry["split"]), patterns(entry["path"])});
    }
    return all;
  }

  std::vector<std::string> patterns(const YAML::Node& paths) {
    if (!paths.IsSequence()) return {text(paths)};
    std::vector<std::string> all;
    for (const YAML::Node& path : paths) all.push_back(text(path));
    return all;
  }

  std::string text(const YAML::Node& node) {
    if (!node.IsScalar()) throw YAML::Exception(node.Mark(), "a name or a path is expected");
    bytes_ += sizeof(std::string) + node.Scalar().size();
    if (bytes_ > kMostPatternBytes) throw YAML::Exception(node.Mark(), "'configs' names too many files");
    return node.Scalar();
  }

  std::size_t bytes_ = 0;
};

}  // namespace

std::vector<DatasetConfig> read_dataset_configs(const fs::path& folder) {
  std::vector<DatasetConfig> configs;
  for (const char* name : kCardFiles) {
    const fs::path file = folder / name;
    if (!fs::is_regular_file(file)) continue;
    const std::string yaml = file.extension() == ".md" ? front_matter(read_text(file)) : read_text(file);
    try {
      if (yaml.size() > kLargestCard) throw YAML::Exception({}, fmt::format("it exceeds {} bytes", kLargestCard));
      const YAML::Node card = YAML::Load(yaml);
      if (card.IsMap() && is_given(card["configs"])) configs = ConfigsReader().configs(card["configs"]);
    } catch (const YAML::Exception& error) {
      throw InputError(
          fmt::format("{}:{}: the data set's card cannot be read ({}). Correct it, or pass it by with data_dir: '.' "
                      "and data_files.",
                      file.string(), error.mark.line + 1, error.msg));
    }
  }
  return configs;
}

}  // namespace dpo
