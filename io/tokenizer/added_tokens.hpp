#pragma once

#include <bitset>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/tokenizer/stages.hpp"
#include "io/tokenizer/vocabulary.hpp"

namespace dpo::tokenizer {

/// A token that is cut out of the text before BPE sees it.
struct AddedToken {
  std::string content;
  bool special = true;
  bool normalized = false;   ///< is looked for after the normalizer, not before it
  bool single_word = false;  ///< does not count inside a word
  bool lstrip = false;       ///< swallows the white space before it
  bool rstrip = false;       ///< and after it
};

class AddedTokens {
 public:
  /// A known token keeps its id and takes the new flags. A new one takes the next free id, whatever id a file wrote
  /// beside it: so it is in Hugging Face's tokenizers.
  void add(const AddedToken& token, const Vocabulary& vocabulary);

  [[nodiscard]] std::optional<std::int32_t> id_of(std::string_view content) const;
  [[nodiscard]] const std::map<std::int32_t, AddedToken>& by_id() const { return by_id_; }

 private:
  std::map<std::int32_t, AddedToken> by_id_;
  std::map<std::string, std::int32_t, std::less<>> ids_;
};

/// Finds added tokens in text: the leftmost first, and there the longest.
class TokenFinder {
 public:
  struct Entry {
    AddedToken token;
    std::int32_t id;
    bool stays_text;  ///< hides shorter tokens inside it, but is then encoded like other text
  };

  explicit TokenFinder(std::vector<Entry> entries);

  /// Appends the tokens to `ids` and gives the text between them to `between`, all in the order of the text.
  void split(Piece piece, std::vector<std::int32_t>& ids, const Sink& between) const;

 private:
  [[nodiscard]] const Entry* longest_prefix(std::string_view text) const;

  std::vector<Entry> entries_;  // sorted by content
  std::bitset<256> first_bytes_;
};

}  // namespace dpo::tokenizer
