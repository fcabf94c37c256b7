#include "io/tokenizer/added_tokens.hpp"

#include <algorithm>
#include <utility>

#include "io/tokenizer/pattern.hpp"
#include "io/tokenizer/unicode.hpp"

namespace dpo::tokenizer {
namespace {

bool is_space(const Character& character) {
  static const Pattern kSpace = Pattern::regex(R"(\p{White_Space})");
  return kSpace.occurs_in(character.bytes);
}

bool is_word(const Character& character) {
  static const Pattern kWord = Pattern::regex(R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}])");
  return kWord.occurs_in(character.bytes);
}

bool touches_word(std::string_view text, std::size_t begin, std::size_t end) {
  return (begin > 0 && is_word(last_character(text.substr(0, begin)))) ||
         (end < text.size() && is_word(first_character(text.substr(end))));
}

std::size_t skip_space_back(std::string_view text, std::size_t at, std::size_t floor) {
  while (at > floor) {
    const Character character = last_character(text.substr(0, at));
    if (!is_space(character)) break;
    at -= character.bytes.size();
  }
  return std::max(at, floor);
}

std::size_t skip_space(std::string_view text, std::size_t at) {
  while (at < text.size()) {
    const Character character = first_character(text.substr(at));
    if (!is_space(character)) break;
    at += character.bytes.size();
  }
  return at;
}

}  // namespace

void AddedTokens::add(const AddedToken& token, const Vocabulary& vocabulary) {
  if (token.content.empty()) return;
  const auto next_id =
      std::max(static_cast<std::int32_t>(vocabulary.tokens().size()), by_id_.empty() ? 0 : by_id_.rbegin()->first + 1);
  const std::int32_t id = id_of(token.content).value_or(vocabulary.id_of(token.content).value_or(next_id));
  ids_[token.content] = id;
  AddedToken& known = by_id_.try_emplace(id, token).first->second;
  const bool was_special = known.special;
  known = token;
  known.special = token.special || was_special;
}

std::optional<std::int32_t> AddedTokens::id_of(std::string_view content) const {
  const auto found = ids_.find(content);
  if (found == ids_.end()) return std::nullopt;
  return found->second;
}

TokenFinder::TokenFinder(std::vector<Entry> entries) : entries_(std::move(entries)) {
  std::erase_if(entries_, [](const Entry& entry) { return entry.token.content.empty(); });
  std::stable_sort(entries_.begin(), entries_.end(),
                   [](const Entry& a, const Entry& b) { return a.token.content < b.token.content; });
  for (const Entry& entry : entries_) first_bytes_.set(static_cast<unsigned char>(entry.token.content.front()));
}

const TokenFinder::Entry* TokenFinder::longest_prefix(std::string_view text) const {
  // If the last entry that sorts no later than the text is no prefix of it, then any prefix lies in what the two share.
  const auto sorts_before = [](std::string_view key, const Entry& entry) { return key < entry.token.content; };
  auto end = entries_.end();
  while ((end = std::upper_bound(entries_.begin(), end, text, sorts_before)) != entries_.begin()) {
    const Entry& entry = *(end - 1);
    const std::string& content = entry.token.content;
    if (text.starts_with(content)) return &entry;
    text = {text.begin(), std::mismatch(text.begin(), text.end(), content.begin(), content.end()).first};
  }
  return nullptr;
}

void TokenFinder::split(Piece piece, std::vector<std::int32_t>& ids, const Sink& between) const {
  const std::string_view text = piece.text;
  std::size_t done = 0;
  for (std::size_t at = 0; at < text.size();) {
    const Entry* entry = first_bytes_[static_cast<unsigned char>(text[at])] ? longest_prefix(text.substr(at)) : nullptr;
    if (entry == nullptr) {
      ++at;
      continue;
    }
    const AddedToken& token = entry->token;
    std::size_t begin = at;
    at += token.content.size();  // not past what rstrip takes: a token made of white space is still found there
    if (entry->stays_text || (token.single_word && touches_word(text, begin, at))) continue;

    if (token.lstrip) begin = skip_space_back(text, begin, done);
    if (begin > done) between(piece.slice(done, begin));
    done = token.rstrip ? skip_space(text, std::max(at, done)) : at;
    if (begin < done) ids.push_back(entry->id);
  }
  if (done < text.size()) between(piece.slice(done, text.size()));
}

}  // namespace dpo::tokenizer
