#pragma once

#include <cstdint>
#include <ctime>
#include <filesystem>
#include <optional>
#include <string>

#include "io/chat/chat_template.hpp"
#include "io/json_lines.hpp"
#include "io/tokenizer/tokenizer.hpp"
#include "src/config/options.hpp"
#include "src/data/encoded_row.hpp"

namespace dpo {

struct ChatPair;
struct PlainPair;

/// Turns rows into token ids, and says which of them are scored.
class Encoder {
 public:
  /// `tokenizer` must outlive this. Token ids must be below `vocabulary`, unless that is 0.
  Encoder(const Options& options, const Tokenizer& tokenizer, const std::filesystem::path& tokenizer_folder,
          std::int64_t vocabulary);

  /// Safe to call from several threads. An InputError gives the cause and the remedy, not the place.
  [[nodiscard]] EncodedRow encode(const Record& record) const;

 private:
  void encode_pair(const PlainPair& pair, EncodedRow& row) const;
  void encode_pair(const ChatPair& pair, EncodedRow& row) const;
  [[nodiscard]] const ChatTemplate& template_for(const ChatPair& pair) const;
  [[nodiscard]] std::int32_t end_token_of(const TokenIds& answer, const std::vector<Branch::Range>& scored) const;
  void check_vocabulary(const TokenIds& ids) const;

  const Tokenizer& tokenizer_;
  std::filesystem::path folder_;
  std::int64_t vocabulary_;
  bool lossless_;
  std::time_t now_;
  std::optional<ChatTemplate> template_;
  std::optional<ChatTemplate> tool_template_;
  std::string why_no_template_;  ///< matters only once a row holds messages
};

}  // namespace dpo
