#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace dpo::test {

std::filesystem::path source_dir();
std::filesystem::path binary_dir();
/// TRL's numbers on tiny models.
std::filesystem::path golden_dir();
/// Others' real files, kept outside the repository. Tests that read them skip where the folder is absent.
std::filesystem::path public_dir();

/// A new folder that is removed with this object.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(std::string_view name) const { return path_ / name; }
  /// Returns the file's path.
  std::filesystem::path write(std::string_view name, std::string_view bytes) const;
  /// A copy of a golden model's folder, to be changed.
  [[nodiscard]] std::filesystem::path copy_model(std::string_view name) const;

 private:
  std::filesystem::path path_;
};

}  // namespace dpo::test
