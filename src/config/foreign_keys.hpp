#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "src/config/settings.hpp"

namespace dpo {

/// A key of TRL or Transformers that would change the result, and is not honoured.
struct UnsupportedKey {
  std::string_view name;
  std::vector<std::string_view> harmless;  ///< Values, beside null, that ask for what happens anyway.
  std::string_view remedy;
};

/// Keys of TRL and Transformers that cannot change the result here, whatever their value.
std::span<const std::string_view> inert_keys();
std::span<const UnsupportedKey> unsupported_keys();
/// The names of both.
std::vector<std::string_view> foreign_key_names();

/// Throws InputError if the setting's value would change the result.
void refuse_unless_harmless(const UnsupportedKey& key, const Setting& setting);

/// Whether the setting is one of these keys. Throws InputError if its value would change the result.
bool accept_foreign_key(const Setting& setting);

}  // namespace dpo
