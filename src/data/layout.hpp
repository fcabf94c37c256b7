#pragma once

#include <cstdint>
#include <string_view>

namespace dpo {

/// How a row's columns hold its pair.
enum class Layout : std::uint8_t { kStrings, kWholeStrings, kMessages, kWholeChats };

constexpr std::string_view describe(Layout layout) {
  switch (layout) {
    case Layout::kStrings: return "a prompt and two answers, as strings";
    case Layout::kWholeStrings: return "two whole texts, whose common start is the prompt";
    case Layout::kMessages: return "a prompt and two answers, as messages";
    case Layout::kWholeChats: return "two whole chats, whose common messages are the prompt";
  }
  return {};
}

}  // namespace dpo
