#include "src/run/run_files.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <span>
#include <string>

namespace dpo {
namespace {

namespace fs = std::filesystem;

constexpr auto kOutputs = std::to_array<const char*>({
    kRunYaml,
    kRunState,
    "metrics.h5",
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "adapter_config.json",
    "adapter_model.safetensors",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9].safetensors",
});

/// Made by a scheduler or a shell before the run starts, or by the file system.
constexpr auto kBystanders = std::to_array<const char*>(
    {".*", "*.log", "*.out", "*.err", "log", "logs", "*log.txt", "*.[oe][0-9]*", "lost+found", "*.partial"});

bool matches(const std::string& name, std::span<const char* const> patterns) {
  return std::any_of(patterns.begin(), patterns.end(),
                     [&](const char* pattern) { return fnmatch(pattern, name.c_str(), 0) == 0; });
}

/// The name that NAME.partial or NAME.PID.partial was to get.
std::string final_name(const fs::path& file) {
  if (file.extension() != ".partial") return file.filename();
  const fs::path name = file.stem();
  return name.extension().string().find_first_not_of(".0123456789") == std::string::npos ? name.stem() : name;
}

std::vector<fs::path> entries(const fs::path& folder) {
  std::error_code absent;
  std::vector<fs::path> paths(fs::directory_iterator(folder, absent), fs::directory_iterator{});
  std::sort(paths.begin(), paths.end());
  return paths;
}

}  // namespace

std::vector<fs::path> run_files_in(const fs::path& folder) {
  std::vector<fs::path> files = entries(folder);
  std::erase_if(files, [](const fs::path& file) {
    return !matches(final_name(file), kOutputs) && !matches(final_name(file), kTokenizerFiles);
  });
  if (fs::is_symlink(folder / kMoreTemplates)) return files;
  for (const fs::path& file : entries(folder / kMoreTemplates)) {
    if (final_name(file).ends_with(".jinja")) files.push_back(file);
  }
  return files;
}

std::vector<fs::path> contents_of(const fs::path& folder) {
  std::vector<fs::path> paths = entries(folder);
  std::erase_if(paths, [](const fs::path& path) { return matches(path.filename(), kBystanders); });
  return paths;
}

}  // namespace dpo
