#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "io/hub/dataset_card.hpp"

namespace dpo {

/// The files of a data set, named by their paths from its root.
class FileTree {
 public:
  /// A local folder, which is walked only as far as patterns reach. They may be absolute, or lead out of it.
  explicit FileTree(std::filesystem::path root) : root_(std::move(root)) {}
  /// A Hub repository's listing, sorted.
  explicit FileTree(std::vector<std::string> files) : listed_(std::move(files)) {}

  /// Sorted. `**` stands for any number of folders. As in `datasets`, hidden files and folders, and folders such as
  /// `__pycache__`, match only where the pattern spells out their first characters.
  std::vector<std::string> glob(const std::filesystem::path& pattern);

 private:
  const std::vector<std::string>& files_under(const std::filesystem::path& folder, int depth);

  std::filesystem::path root_;
  std::optional<std::vector<std::string>> listed_;
  std::map<std::pair<std::filesystem::path, int>, std::vector<std::string>> walked_;
};

/// The splits that the names of the files in `folder` imply, by the rules of `datasets`. Empty if it holds no data.
std::vector<SplitPatterns> infer_splits(FileTree& tree, const std::filesystem::path& folder);

/// The data files that a pattern matches. One without wildcards names a file, whatever its extension.
std::vector<std::string> data_files(FileTree& tree, const std::filesystem::path& pattern);

bool has_wildcards(const std::string& pattern);

/// Leaves in `files` those of the commonest format, each once, and returns the others.
std::vector<std::string> keep_commonest_format(std::vector<std::string>& files);

}  // namespace dpo
