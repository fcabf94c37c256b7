#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/tokenizer/index_table.hpp"

namespace dpo::tokenizer {

/// Many short texts in one allocation.
class TextList {
 public:
  void push_back(std::string_view text) {
    bytes_ += text;
    bounds_.push_back(bytes_.size());
  }
  [[nodiscard]] std::size_t size() const { return bounds_.size() - 1; }
  /// The texts from `first` on, joined.
  [[nodiscard]] std::string_view joined(std::size_t first, std::size_t count) const {
    return {bytes_.data() + bounds_[first], bounds_[first + count] - bounds_[first]};
  }
  std::string_view operator[](std::size_t index) const { return joined(index, 1); }

 private:
  std::string bytes_;
  std::vector<std::size_t> bounds_{0};
};

/// The tokens of a BPE model and their ids, both ways.
class Vocabulary {
 public:
  /// Ids index an array, so a file cannot ask for any number.
  static constexpr std::int32_t kMaxId = (1 << 24) - 1;

  /// `ids[i]` belongs to `tokens[i]`, and lies in 0..kMaxId. Throws std::invalid_argument if a token comes twice.
  Vocabulary(TextList tokens, std::vector<std::int32_t> ids);

  [[nodiscard]] std::optional<std::int32_t> id_of(std::string_view token) const;
  [[nodiscard]] std::optional<std::string_view> token_of(std::int32_t id) const;
  [[nodiscard]] const TextList& tokens() const { return tokens_; }
  /// The highest id plus one: more than the count of tokens, where ids are skipped.
  [[nodiscard]] std::int32_t end_id() const { return static_cast<std::int32_t>(index_of_id_.size()); }

  bool operator==(const Vocabulary& other) const;

 private:
  TextList tokens_;
  std::vector<std::int32_t> ids_;
  IndexTable index_of_token_;
  std::vector<std::int32_t> index_of_id_;
};

}  // namespace dpo::tokenizer
