#pragma once

#include <span>
#include <string_view>

namespace dpo::jinja {

struct BundledTemplate {
  std::string_view name;
  std::string_view source;
};

/// The chat formats that the option `chat_template` knows by name. Each writes the same text as its models' own.
std::span<const BundledTemplate> bundled_templates();

}  // namespace dpo::jinja
