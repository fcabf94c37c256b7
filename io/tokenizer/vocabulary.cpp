#include "io/tokenizer/vocabulary.hpp"

#include <stdexcept>
#include <utility>

namespace dpo::tokenizer {
namespace {

std::uint32_t hash_of(std::string_view token) {
  return static_cast<std::uint32_t>(std::hash<std::string_view>{}(token));
}

}  // namespace

Vocabulary::Vocabulary(TextList tokens, std::vector<std::int32_t> ids)
    : tokens_(std::move(tokens)), ids_(std::move(ids)), index_of_token_(ids_.size()) {
  for (std::int32_t index = 0; index < std::ssize(ids_); ++index) {
    const std::string_view token = tokens_[index];
    const auto is_token = [&](std::int32_t other) { return tokens_[other] == token; };
    if (index_of_token_.assign(hash_of(token), index, is_token) != IndexTable::kAbsent) {
      throw std::invalid_argument("the vocabulary lists '" + std::string(token) + "' twice");
    }
    if (ids_[index] >= end_id()) index_of_id_.resize(ids_[index] + 1, IndexTable::kAbsent);
    index_of_id_[ids_[index]] = index;
  }
}

std::optional<std::int32_t> Vocabulary::id_of(std::string_view token) const {
  const auto index = index_of_token_.find(hash_of(token), [&](std::int32_t other) { return tokens_[other] == token; });
  if (index == IndexTable::kAbsent) return std::nullopt;
  return ids_[index];
}

std::optional<std::string_view> Vocabulary::token_of(std::int32_t id) const {
  if (id < 0 || id >= end_id() || index_of_id_[id] == IndexTable::kAbsent) return std::nullopt;
  return tokens_[index_of_id_[id]];
}

bool Vocabulary::operator==(const Vocabulary& other) const {
  if (ids_.size() != other.ids_.size()) return false;
  for (std::size_t index = 0; index < ids_.size(); ++index) {
    if (other.id_of(tokens_[index]) != ids_[index]) return false;
  }
  return true;
}

}  // namespace dpo::tokenizer
