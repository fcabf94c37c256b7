#pragma once

#include <cstdint>
#include <string_view>

namespace dpo {

/// How a row's columns hold its pair.
enum class RowLayout : std::uint8_t { kStrings, kWholeStrings, kMessages, kWholeChats, kStringsAsChat, kTokens };

constexpr std::string_view describe(RowLayout layout) {
  switch (layout) {
    case RowLayout::kStrings: return "a prompt and two answers, as plain text with no chat template";
    case RowLayout::kWholeStrings: return "two whole texts, whose common start is the prompt";
    case RowLayout::kMessages: return "a prompt and two answers, as messages";
    case RowLayout::kWholeChats: return "two whole chats, whose common messages are the prompt";
    case RowLayout::kStringsAsChat: return "a prompt and two answers, as strings put through the chat template";
    case RowLayout::kTokens: return "a prompt and two answers, as token ids";
  }
  return {};
}

}  // namespace dpo
