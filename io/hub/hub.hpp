#pragma once

#include <filesystem>
#include <string>

#include "io/hub/settings.hpp"

namespace dpo {

struct ModelRequest {
  std::string name;               ///< A folder, or a name on the Hugging Face Hub such as "Qwen/Qwen3-0.6B".
  std::string revision = "main";  ///< A branch, a tag or a commit.
  std::string cache_dir;          ///< Takes the place of HF_HUB_CACHE, as `cache_dir` does in `from_pretrained`.
  bool with_weights = true;       ///< If false, the configuration and the tokenizer are enough.
};

/// The folder that holds a model or an adapter. A local folder is returned as it is. A Hub name resolves to a snapshot
/// in the cache that is shared with huggingface_hub, and what that lacks is downloaded, with progress on standard
/// error. Throws InputError if the files are neither there nor to be had.
std::filesystem::path resolve_model(const ModelRequest& request);

/// The same, with `settings` in place of the environment and of `cache_dir`.
std::filesystem::path resolve_model(const ModelRequest& request, const HubSettings& settings);

}  // namespace dpo
