#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "io/hub/settings.hpp"

namespace dpo {

/// One split of a data set, in the terms of `datasets.load_dataset`.
struct DatasetRequest {
  std::string name;  ///< A Hub name or a local folder.
  std::string revision = "main";
  std::string config;                   ///< Empty for the default one.
  std::string data_dir;                 ///< Looks for files in this subfolder only.
  std::vector<std::string> data_files;  ///< Glob patterns; their files form the split "train".
  std::string split = "train";          ///< Without a slice.
  std::string cache_dir;
};

/// The data files of the requested split, in the order in which `datasets` reads them. Of a Hub
/// data set only those are downloaded. A missing split or configuration is an InputError that
/// lists those present.
std::vector<std::filesystem::path> resolve_dataset(const DatasetRequest& request);

/// The same, with `settings` in place of the environment and of `cache_dir`.
std::vector<std::filesystem::path> resolve_dataset(const DatasetRequest& request, const HubSettings& settings);

}  // namespace dpo
