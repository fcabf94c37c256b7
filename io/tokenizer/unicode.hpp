#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace dpo::tokenizer {

struct Character {
  std::int32_t code;
  std::string_view bytes;
};

/// For both, `text` is UTF-8 and not empty.
Character first_character(std::string_view text);
Character last_character(std::string_view text);

bool is_utf8(std::string_view bytes);

/// Puts one U+FFFD for each stray byte and each unfinished character.
std::string repair_utf8(std::string_view bytes);

/// NFC is {compose}, NFKD is {compatibility}, and so on.
struct NormalForm {
  bool compose;
  bool compatibility;
};
std::string normalize(std::string_view text, NormalForm form);

/// Spells each byte as one printable character, as GPT-2's vocabulary does: a space is U+0120.
std::string to_byte_alphabet(std::string_view bytes);
/// The way back. A token with a character from outside the alphabet, as added tokens may have, stays as it is.
std::string from_byte_alphabet(std::string_view token);

}  // namespace dpo::tokenizer
