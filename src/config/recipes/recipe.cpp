#include "src/config/recipes/recipe.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <sstream>

#include "kernels/errors.hpp"
#include "src/config/foreign_keys.hpp"
#include "src/config/option_table.hpp"
#include "src/config/words.hpp"

namespace dpo {
namespace {

bool is_scalar(const Setting& setting) { return setting.shape == Setting::Shape::words && setting.items.size() == 1; }
bool is_folded(std::string_view text) { return text.starts_with('{') || text.starts_with('['); }
Setting opened(const Setting& setting) {
  return is_scalar(setting) && is_folded(trimmed(setting.items.front())) ? unfold(setting) : setting;
}

bool agree(const std::vector<std::string>& first, const std::vector<std::string>& second) {
  return std::ranges::equal(first, second, [](const std::string& a, const std::string& b) {
    return a == b || (as_number(a) && as_number(a) == as_number(b)) ||
           (as_boolean(a) && as_boolean(a) == as_boolean(b));
  });
}

}  // namespace

std::vector<std::string_view> names_in(KeyList keys) {
  std::vector<std::string_view> names;
  for (std::size_t begin = 0, end = 0; begin < keys.size(); begin = end + 1) {
    end = std::min(keys.find(' ', begin), keys.size());
    names.push_back(keys.substr(begin, end - begin));
  }
  return names;
}

bool is_listed(KeyList keys, std::string_view name) {
  return std::ranges::any_of(names_in(keys), [name](std::string_view key) {
    return key.ends_with('*') ? name.starts_with(key.substr(0, key.size() - 1)) : name == key;
  });
}

bool has_value(const Setting& setting) {
  return !setting.items.empty() && !(is_scalar(setting) && means_unset(setting.items.front()));
}

void refuse(const Setting& setting, std::string_view message) {
  throw InputError(fmt::format("{}: {} {}.", setting.place, setting.spelling(), message));
}

std::string text_in(const Setting& setting) {
  if (!is_scalar(setting)) refuse(setting, "must be one value. Write it after the name, on the same line");
  return std::string(trimmed(setting.items.front()));
}

std::string choice_in(const Setting& setting) { return lower_case(text_in(setting)); }

double number_in(const Setting& setting) {
  const std::optional<double> number = as_number(text_in(setting));
  if (!number) refuse(setting, fmt::format("must be a number, not {}. Correct it", in_quotes(text_in(setting))));
  return *number;
}

bool switch_in(const Setting& setting) {
  const std::optional<bool> on = as_boolean(text_in(setting));
  if (!on) refuse(setting, fmt::format("must be true or false, not {}. Correct it", in_quotes(text_in(setting))));
  return *on;
}

std::vector<std::string> words_in(const Setting& setting) {
  const Setting list = opened(setting);
  if (list.shape != Setting::Shape::words) refuse(setting, "must be a list of values. Write it as [a, b]");
  std::vector<std::string> words;
  for (const std::string& item : list.items) {
    std::istringstream stream(item);
    for (std::string word; std::getline(stream, word, ',');) {
      if (!trimmed(word).empty()) words.emplace_back(trimmed(word));
    }
  }
  return words;
}

std::vector<Setting> parts_of(const Setting& setting) {
  const Setting whole = opened(setting);
  if (whole.shape == Setting::Shape::words && has_value(whole)) {
    refuse(setting, "must hold keys with values. Write one 'key: value' on each line below it, indented");
  }
  std::vector<Setting> parts;
  if (!has_value(whole)) return parts;
  for (const std::string& item : whole.items) {
    const std::size_t equals = is_folded(item) ? std::string::npos : item.find('=');
    const std::string key = equals == std::string::npos ? std::to_string(parts.size()) : item.substr(0, equals);
    const Setting part{setting.name + "." + key, setting.place, {item.substr(equals + 1)}};
    parts.push_back(whole.shape == Setting::Shape::nested ? opened(part) : part);
  }
  return parts;
}

std::string key_of(const Setting& part, const Setting& parent) { return part.name.substr(parent.name.size() + 1); }

std::optional<Setting> Recipe::find(std::string_view name) const {
  const auto last = std::find_if(settings_.rbegin(), settings_.rend(), [&](const auto& s) { return s.name == name; });
  return last != settings_.rend() && has_value(*last) ? std::optional(*last) : std::nullopt;
}

bool Recipe::has_flag(std::string_view name) const {
  return std::ranges::any_of(settings_, [name](const Setting& s) { return s.name == name && is_flag(s); });
}

Options Recipe::with(KeyList names) const {
  std::vector<Setting> wanted = settings_;
  std::erase_if(wanted, [names](const Setting& setting) { return !is_listed(names, setting.name); });
  return apply_settings({}, wanted).options;
}

std::optional<Setting> Recipe::take(std::string_view name) {
  std::optional<Setting> last = find(name);
  std::erase_if(settings_, [name](const Setting& setting) { return setting.name == name; });
  return last;
}

void Recipe::record(std::string_view source, const Setting& result) {
  const std::string value = fmt::format("{}", fmt::join(result.items, " "));
  translation.push_back(fmt::format("{} -> {}: {}", source, result.name, in_quotes(value)));
}

void Recipe::rename(std::string_view from, std::string_view to) {
  const std::optional<Setting> source = take(from);
  if (source) set(to, source->items, *source);
}

void Recipe::set(std::string_view name, std::vector<std::string> items, const Setting& source) {
  const std::optional<Setting> other = find(name);
  if (other && !other->is_assumed && is_flag(*other) == is_flag(source) && !agree(other->items, items)) {
    refuse(source, fmt::format("sets {}, which {} ({}) sets to something else. Keep one of the two", name,
                               other->spelling(), other->place));
  }
  if (is_flag(source) || !has_flag(name)) replace(name, std::move(items), source);
}

void Recipe::replace(std::string_view name, std::vector<std::string> items, const Setting& source) {
  settings_.push_back(
      {.name = std::string(name), .place = source.place, .items = std::move(items), .origin = source.spelling()});
  record(source.spelling(), settings_.back());
}

void Recipe::assume(std::initializer_list<std::pair<std::string_view, std::string>> defaults) {
  for (const auto& fallback : defaults) {
    if (std::ranges::find(settings_, fallback.first, &Setting::name) != settings_.end()) continue;
    settings_.push_back({.name = std::string(fallback.first), .items = {fallback.second}, .is_assumed = true});
    record("default", settings_.back());
  }
}

void Recipe::ignore(const Setting& setting) {
  if (std::ranges::find(ignored, setting.spelling()) == ignored.end()) ignored.push_back(setting.spelling());
}

void Recipe::ignore(KeyList keys) {
  const auto is_ignored = [keys](const Setting& s) { return is_listed(keys, s.name) && !find_option(s.name); };
  for (const Setting& setting : settings_) {
    if (is_ignored(setting)) ignore(setting);
  }
  std::erase_if(settings_, is_ignored);
}

bool Recipe::drop_from_file(std::string_view name) {
  return std::erase_if(settings_, [name](const Setting& s) { return s.name == name && !is_flag(s); }) > 0;
}

void Recipe::flatten(std::string_view name) {
  const std::optional<Setting> whole = take(name);
  if (!whole) return;
  const std::vector<Setting> parts = parts_of(*whole);
  settings_.insert(is_flag(*whole) ? settings_.end() : settings_.begin(), parts.begin(), parts.end());
}

void Recipe::forbid(KeyList keys, KeyList harmless, std::string_view remedy) {
  for (const std::string_view name : names_in(keys)) {
    const std::optional<Setting> setting = take(name);
    if (!setting) continue;
    refuse_unless_harmless({name, names_in(harmless), remedy}, *setting);
    ignore(*setting);
  }
}

}  // namespace dpo
