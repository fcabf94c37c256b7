#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "src/config/faults.hpp"
#include "src/config/settings.hpp"
#include "src/config/words.hpp"

namespace dpo {

inline bool is_flag(const Setting& setting) { return setting.place == kCommandLine; }
/// Whether it holds anything but null.
bool has_value(const Setting& setting);

/// These throw InputError, with the setting's place, for a value of another kind.
std::string text_in(const Setting& setting);
/// In lower case, to be compared with names.
std::string choice_in(const Setting& setting);
double number_in(const Setting& setting);
std::int64_t count_in(const Setting& setting);
bool switch_in(const Setting& setting);
/// The items of a list, or of text such as "a,b".
std::vector<std::string> words_in(const Setting& setting);
/// The entries of a map or a list, named as in `parent.key`; a list's keys are its indices.
std::vector<Setting> parts_of(const Setting& setting);
/// What follows `parent.` in the name of one of its parts.
std::string key_of(const Setting& part, const Setting& parent);
/// What follows the last dot.
std::string last_part(std::string_view dotted);

/// Throws InputError: the setting's place and name, then `message`.
[[noreturn]] void refuse(const Setting& setting, std::string_view message);
/// "write a: 1" or "write --a 1" for `a=1`, in the way that `source` was given.
std::string to_write(std::string_view assignment, const Setting& source);

/// Keys that would change the result and are not honoured.
struct UnsupportedKeys {
  KeyList keys;
  KeyList harmless;  ///< Values, beside null, that ask for what happens anyway.
  std::string_view cause;
  std::string_view instead;  ///< The `name=value` that does the key's job, if one does.
};

/// A file's settings and the flags after them, while other tools' keys are rewritten into options.
class Recipe {
 public:
  Recipe(std::vector<Setting> settings, Faults& found) : faults(found), settings_(std::move(settings)) {}

  /// The last of that name, unless it is null.
  [[nodiscard]] std::optional<Setting> find(std::string_view name) const;
  [[nodiscard]] bool has_flag(std::string_view name) const;
  /// The values of these options as things stand.
  [[nodiscard]] Options with(KeyList names) const;
  [[nodiscard]] const std::vector<Setting>& settings() const { return settings_; }

  /// Like find(), but removes all of that name.
  std::optional<Setting> take(std::string_view name);
  std::string take_text(std::string_view name, std::string_view fallback = {});
  /// Like take(), but leaves the flags. For a key that has an option's name and another meaning.
  std::optional<Setting> take_from_file(std::string_view name);
  void drop_nulls_of_file();

  void rename(std::string_view from, std::string_view to);
  /// Sets an option because of `source`. A flag wins over this, unless `source` is one too.
  void set(std::string_view name, std::vector<std::string> items, const Setting& source);
  void set_datasets(std::string_view name, const std::vector<DatasetEntry>& entries, const Setting& source);
  /// Changes the value that the option has, wherever that came from.
  void replace(std::string_view name, std::vector<std::string> items, const Setting& source);
  /// The tool's defaults, each as `name=value`, for options that nothing sets.
  void assume(KeyList defaults);

  /// Removes the keys, to be listed as having no effect. Options are left alone.
  void ignore(KeyList keys);
  void ignore(const Setting& setting);
  /// A fault for each of the keys whose value is not harmless. The others are ignored.
  void forbid(const UnsupportedKeys& unsupported);

  /// Puts a map's entries in its place, under names such as `peft_config.r`.
  void flatten(std::string_view name);
  /// A map's entries under their own keys, to be taken one by one and then given to finish().
  [[nodiscard]] Recipe inside(const Setting& map) const;
  /// Ignores what is left of `inner` if it is among `inert`, and otherwise finds fault with it.
  void finish(const Recipe& inner, KeyList inert, std::string_view tool);

  Faults& faults;
  std::string version;            ///< the tool and the version whose keys and defaults are taken
  std::int64_t gpus_per_row = 1;  ///< that take the same rows there, and so count as one in the total batch
  std::vector<std::string> ignored;
  std::vector<std::string> notes;
  std::vector<std::string> translation;  ///< for run.yaml

 private:
  void record(std::string_view source, const Setting& result);

  std::vector<Setting> settings_;
};

}  // namespace dpo
