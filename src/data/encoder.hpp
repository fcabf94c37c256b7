#pragma once

#include <cstdint>
#include <ctime>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "io/chat/chat_template.hpp"
#include "io/tokenizer/tokenizer.hpp"
#include "src/config/data_settings.hpp"
#include "src/data/encoded_row.hpp"
#include "src/data/selection.hpp"
#include "src/data/special_tokens.hpp"

namespace dpo {

struct ChatPair;
struct PlainPair;

/// Turns rows into token ids, and says which of them are scored.
class Encoder {
 public:
  /// `options` and `tokenizer` must outlive this.
  Encoder(const DataSettings& options, const Tokenizer& tokenizer, const std::filesystem::path& tokenizer_folder);

  /// Safe to call from several threads. An InputError gives the cause and the remedy, not the place.
  [[nodiscard]] EncodedRow encode(const FileRecord& given, const RowSchema& schema) const;

  /// The example that a row gives within the limits on length. Its remarks say what was cut, and whether it is dropped.
  [[nodiscard]] CutExample cut(EncodedRow& row) const;
  [[nodiscard]] bool has_template() const { return template_.has_value(); }

  /// Equal for two encoders only if they give the same ids.
  [[nodiscard]] std::string identity() const;

 private:
  struct Template {
    ChatTemplate plain;
    std::optional<ChatTemplate> tagged;  ///< with_visible_tags(), for `assistant_only_loss`
  };

  /// With `scores_prompt`, the prompt counts as part of the row's one answer.
  void encode_pair(const PlainPair& pair, bool scores_prompt, EncodedRow& row) const;
  void encode_pair(ChatPair pair, bool scores_prompt, EncodedRow& row) const;
  static void encode_pair(TokenizedPair pair, bool scores_prompt, EncodedRow& row);
  void review(EncodedRow& row) const;
  [[nodiscard]] std::optional<Template> prepared(const std::optional<ChatTemplate>& given) const;
  [[nodiscard]] const Template& template_for(bool has_tools, RowLayout layout) const;
  [[nodiscard]] std::int32_t end_token_of(const TokenIds& answer, const std::vector<Completion::Range>& scored) const;

  const DataSettings& options_;
  const Tokenizer& tokenizer_;
  SpecialTokens special_;
  std::filesystem::path folder_;
  bool lossless_;
  bool is_template_given_;
  std::time_t now_;
  Json variables_ = Json::object();  ///< the run's chat_template_kwargs
  std::optional<Template> template_;
  std::optional<Template> tool_template_;
  std::string why_no_template_;  ///< matters only once a row holds messages
};

}  // namespace dpo
