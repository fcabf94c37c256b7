#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "src/config/settings.hpp"

namespace dpo {

/// Names with spaces between them. One that ends in `*` stands for all that start so.
using KeyList = std::string_view;
std::vector<std::string_view> names_in(KeyList keys);
bool is_listed(KeyList keys, std::string_view name);

inline bool is_flag(const Setting& setting) { return setting.place == kCommandLine; }
/// Whether it holds anything but null.
bool has_value(const Setting& setting);

/// These throw InputError, with the setting's place, for a value of another kind.
std::string text_in(const Setting& setting);
/// In lower case, to be compared with names.
std::string choice_in(const Setting& setting);
double number_in(const Setting& setting);
bool switch_in(const Setting& setting);
/// The items of a list, or of text such as "a,b".
std::vector<std::string> words_in(const Setting& setting);
/// The entries of a map or a list, named as in `parent.key`; a list's keys are its indices.
std::vector<Setting> parts_of(const Setting& setting);
/// What follows `parent.` in the name of one of its parts.
std::string key_of(const Setting& part, const Setting& parent);

/// Throws InputError: the setting's place and name, then `message`.
[[noreturn]] void refuse(const Setting& setting, std::string_view message);

/// A file's settings and the flags after them, while other tools' keys are rewritten into options.
class Recipe {
 public:
  explicit Recipe(std::vector<Setting> settings) : settings_(std::move(settings)) {}

  /// The last of that name, unless it is null.
  [[nodiscard]] std::optional<Setting> find(std::string_view name) const;
  [[nodiscard]] bool has_flag(std::string_view name) const;
  /// An option's value as things stand.
  [[nodiscard]] Options with(KeyList names) const;
  [[nodiscard]] const std::vector<Setting>& settings() const { return settings_; }

  /// Like find(), but removes all of that name.
  std::optional<Setting> take(std::string_view name);
  void rename(std::string_view from, std::string_view to);
  /// Sets an option because of `source`. A flag wins over this, unless `source` is one too.
  void set(std::string_view name, std::vector<std::string> items, const Setting& source);
  /// Changes the value that the option has, wherever that came from.
  void replace(std::string_view name, std::vector<std::string> items, const Setting& source);
  /// The tool's default, for options that nothing sets.
  void assume(std::initializer_list<std::pair<std::string_view, std::string>> defaults);
  /// Removes the keys, to be listed as having no effect. Options are left alone.
  void ignore(KeyList keys);
  void ignore(const Setting& setting);
  /// Removes the option where the file sets it, and returns whether it did.
  bool drop_from_file(std::string_view name);
  /// Puts a map's entries in its place, under names such as `peft_config.r`.
  void flatten(std::string_view name);
  /// Throws InputError if one of the keys has a value other than null or one of `harmless`; else ignores it.
  void forbid(KeyList keys, KeyList harmless, std::string_view remedy);

  std::vector<std::string> ignored;
  std::vector<std::string> notes;
  std::vector<std::string> translation;  ///< for run.yaml

 private:
  void record(std::string_view source, const Setting& result);

  std::vector<Setting> settings_;
};

}  // namespace dpo
