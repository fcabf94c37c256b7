#include "src/run/run_files.hpp"

#include <fcntl.h>
#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <span>
#include <string>
#include <system_error>

#include "io/files.hpp"
#include "kernels/handle.hpp"

namespace dpo {
namespace {

namespace fs = std::filesystem;

constexpr auto kOutputs = std::to_array<const char*>({
    kRunYaml,
    kRunState,
    kMetricsFile,
    kWorstPairsFile,
    kReportPage,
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
  const bool has_pid = name.extension().string().find_first_not_of(".0123456789") == std::string::npos;
  return final_name(has_pid ? name.stem() : name);
}

}  // namespace

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code absent;
  std::vector<fs::path> paths(fs::directory_iterator(folder, absent), fs::directory_iterator{});
  std::sort(paths.begin(), paths.end());
  return paths;
}

std::vector<fs::path> run_files_in(const fs::path& folder) {
  std::vector<fs::path> files = entries_of(folder);
  std::erase_if(files, [](const fs::path& file) {
    return !matches(final_name(file), kOutputs) && !matches(final_name(file), kTokenizerFiles);
  });
  if (!fs::is_symlink(folder / kTrainedAdapter)) {
    for (const fs::path& file : entries_of(folder / kTrainedAdapter)) {
      if (matches(final_name(file), kOutputs)) files.push_back(file);
    }
  }
  if (fs::is_symlink(folder / kMoreTemplates)) return files;
  for (const fs::path& file : entries_of(folder / kMoreTemplates)) {
    if (final_name(file).ends_with(".jinja")) files.push_back(file);
  }
  return files;
}

std::vector<fs::path> contents_of(const fs::path& folder) {
  std::vector<fs::path> paths = entries_of(folder);
  std::erase_if(paths, [](const fs::path& path) { return matches(path.filename(), kBystanders); });
  return paths;
}

void sync_to_disk(const fs::path& path) {
  const Handle<int, close, -1> file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  // Some file systems cannot sync a folder.
  if (fsync(file.get()) != 0 && errno != EINVAL) throw std::system_error(errno, std::generic_category(), path.string());
}

void write_durably(const fs::path& path, std::string_view bytes) {
  const fs::path draft = path.string() + ".partial";
  write_atomically(draft, bytes);
  sync_to_disk(draft);
  fs::rename(draft, path);
  sync_to_disk(path.parent_path());
}

}  // namespace dpo
