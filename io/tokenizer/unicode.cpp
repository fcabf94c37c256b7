#include "io/tokenizer/unicode.hpp"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <span>
#include <vector>

namespace dpo::tokenizer {
namespace {

bool is_ascii(char byte) { return static_cast<unsigned char>(byte) < 0x80; }
bool is_continuation(char byte) { return (static_cast<unsigned char>(byte) & 0xC0) == 0x80; }

/// The first character's length, or a negative number if there is none.
utf8proc_ssize_t read_character(std::string_view bytes, std::int32_t& code) {
  code = static_cast<unsigned char>(bytes.front());
  if (is_ascii(bytes.front())) return 1;
  return utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(bytes.data()), std::ssize(bytes), &code);
}

void append_character(std::string& text, std::int32_t code) {
  std::array<char, 4> bytes{};
  text.append(bytes.data(), utf8proc_encode_char(code, reinterpret_cast<utf8proc_uint8_t*>(bytes.data())));
}

/// Whether more bytes could make one character of `bytes`, which are two or more.
bool begins_character(std::string_view bytes) {
  std::int32_t code = 0;
  return read_character(std::string(bytes) + "\x80\x80", code) > std::ssize(bytes);
}

std::vector<std::int32_t> decompose(std::string_view text, bool compatibility) {
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (compatibility ? UTF8PROC_COMPAT : 0));
  std::array<std::int32_t, 18> parts{};  // the longest decomposition, U+FDFA's
  std::vector<std::int32_t> codes;
  while (!text.empty()) {
    const Character character = first_character(text);
    text.remove_prefix(character.bytes.size());
    const auto count = utf8proc_decompose_char(character.code, parts.data(), parts.size(), options, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
  }
  return codes;
}

/// utf8proc_decompose does this too, but in time quadratic in the length of a run of marks.
void order_marks(std::vector<std::int32_t>& codes) {
  const auto class_of = [](std::int32_t code) { return utf8proc_get_property(code)->combining_class; };
  for (auto run = codes.begin(); run != codes.end();) {
    run = std::find_if(run, codes.end(), class_of);
    const auto end = std::find_if_not(run, codes.end(), class_of);
    if (end - run > 1) std::stable_sort(run, end, [&](auto a, auto b) { return class_of(a) < class_of(b); });
    run = end;
  }
}

void append_normalized(std::string& out, std::string_view text, NormalForm form) {
  constexpr std::int32_t kHangulVowelOYae = 0x11A7;  // joins nothing, yet utf8proc 2.8 drops it after a syllable
  const auto options = static_cast<utf8proc_option_t>(form.compose ? UTF8PROC_COMPOSE | UTF8PROC_STABLE : 0);
  std::vector<std::int32_t> codes = decompose(text, form.compatibility);
  order_marks(codes);
  for (auto part = codes.begin(); part != codes.end();) {
    const auto end = std::find(part + 1, codes.end(), kHangulVowelOYae);
    const auto count = utf8proc_normalize_utf32(&*part, end - part, options);
    for (const std::int32_t code : std::span(part, count)) append_character(out, code);
    part = end;
  }
}

/// Printable Latin-1 bytes stand for themselves, and the other 68 take the code points from 256 on.
struct ByteAlphabet {
  std::array<std::int32_t, 256> code_of{};
  std::array<std::int32_t, 256 + 68> byte_of{};
};

constexpr ByteAlphabet kAlphabet = [] {
  ByteAlphabet alphabet;
  alphabet.byte_of.fill(-1);
  std::int32_t spare = 256;
  for (std::int32_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    alphabet.code_of[byte] = printable ? byte : spare++;
    alphabet.byte_of[alphabet.code_of[byte]] = byte;
  }
  return alphabet;
}();

}  // namespace

Character first_character(std::string_view text) {
  std::int32_t code = 0;
  const auto length = read_character(text, code);
  return {code, text.substr(0, length)};
}

Character last_character(std::string_view text) {
  std::size_t start = text.size() - 1;
  while (is_continuation(text[start])) --start;
  return first_character(text.substr(start));
}

bool is_utf8(std::string_view bytes) {
  std::int32_t code = 0;
  while (!bytes.empty()) {
    const auto length = read_character(bytes, code);
    if (length < 0) return false;
    bytes.remove_prefix(length);
  }
  return true;
}

std::string repair_utf8(std::string_view bytes) {
  std::string text;
  std::int32_t code = 0;
  while (!bytes.empty()) {
    auto length = read_character(bytes, code);
    if (length < 0) {
      code = 0xFFFD;
      length = 1;
      while (length < std::ssize(bytes) && begins_character(bytes.substr(0, length + 1))) ++length;
    }
    append_character(text, code);
    bytes.remove_prefix(length);
  }
  return text;
}

std::string normalize(std::string_view text, NormalForm form) {
  // ASCII is normal in every form and joins nothing before it, so only the last letter before other text can change.
  std::string out;
  out.reserve(text.size());
  for (auto done = text.begin(); done != text.end();) {
    auto start = std::find_if_not(done, text.end(), is_ascii);
    const auto end = std::find_if(start, text.end(), is_ascii);
    if (start != done) --start;
    out.append(done, start);
    append_normalized(out, {start, end}, form);
    done = end;
  }
  return out;
}

std::string to_byte_alphabet(std::string_view bytes) {
  std::string token;
  for (const char byte : bytes) {
    const std::int32_t code = kAlphabet.code_of[static_cast<unsigned char>(byte)];
    if (code < 0x80) {
      token += byte;
    } else {
      append_character(token, code);
    }
  }
  return token;
}

std::string from_byte_alphabet(std::string_view token) {
  std::string bytes;
  for (std::string_view rest = token; !rest.empty();) {
    const Character character = first_character(rest);
    rest.remove_prefix(character.bytes.size());
    if (character.code >= std::ssize(kAlphabet.byte_of) || kAlphabet.byte_of[character.code] < 0) {
      return std::string(token);
    }
    bytes += static_cast<char>(kAlphabet.byte_of[character.code]);
  }
  return bytes;
}

}  // namespace dpo::tokenizer
