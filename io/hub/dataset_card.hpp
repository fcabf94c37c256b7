#pragma once

#include <array>
#include <filesystem>
#include <string>
#include <vector>

namespace dpo {

struct SplitPatterns {
  std::string name;
  std::vector<std::string> patterns;
};

/// An entry under `configs:` in a data set's card.
struct DatasetConfig {
  std::string name;
  bool is_default = false;
  std::string data_dir;
  std::vector<SplitPatterns> splits;  ///< empty where the files' names decide
};

/// The files that can hold a card. The later one wins.
inline constexpr std::array kCardFiles{"README.md", ".huggingface.yaml"};

/// The configurations that the card in `folder` declares, if it has one. Throws InputError for a malformed card.
std::vector<DatasetConfig> read_dataset_configs(const std::filesystem::path& folder);

}  // namespace dpo
