#include "src/data/encoder.hpp"

#include <fmt/core.h>

#include <utility>

#include "kernels/errors.hpp"
#include "src/data/chat_encoder.hpp"
#include "src/data/generation_tags.hpp"
#include "src/data/row_pair.hpp"
#include "src/data/text.hpp"
#include "src/data/token_cache.hpp"
#include "src/data/truncation.hpp"

namespace dpo {
namespace {

using Ranges = std::vector<Completion::Range>;

/// With what `add_bos`, `system_prompt` and `auto_insert_empty_system_msg` put before a chat.
ChatTemplate with_opening(const ChatTemplate& given, const DataOptions& options) {
  const std::string& source = given.source();
  std::string opening;
  const bool has_place = contains(source, "system") || contains(source, "<|im_start|>");
  if (!options.system_prompt.empty() || (options.auto_insert_empty_system_msg && has_place)) {
    // A JSON string is a Jinja string too.
    const std::string text = Json(options.system_prompt).dump(-1, ' ', false, Json::error_handler_t::replace);
    opening += "{% if messages[0].role != 'system' %}{% set messages = [{'role': 'system', 'content': " + text +
               "}] + messages %}{% endif %}{{ '' }}";
  }
  if (options.add_bos && !contains(source, "bos_token")) opening += "{{ bos_token or eos_token }}";
  return opening.empty() ? given : ChatTemplate(opening + source, "the chat template");
}

void swap_answers(PlainPair& pair) { std::swap(pair.chosen, pair.rejected); }
void swap_answers(ChatPair& pair) { std::swap(pair.chosen, pair.rejected); }
void swap_answers(TokenizedPair& pair) {
  std::swap(pair.chosen_ids, pair.rejected_ids);
  std::swap(pair.chosen_scored, pair.rejected_scored);
}

}  // namespace

std::time_t start_of_day(const std::string& date) {
  if (date.empty()) return std::time(nullptr);
  std::tm day{};
  const char* rest = strptime(date.c_str(), "%Y-%m-%d", &day);
  const int day_of_month = day.tm_mday;
  const std::time_t start = timegm(&day);  // turns 30 February into March
  if (rest == nullptr || *rest != '\0' || day.tm_mday != day_of_month) {
    throw InputError(fmt::format("template_date: '{}' is not a date. Write it as YYYY-MM-DD.", date));
  }
  return start;
}

Encoder::Encoder(const DataSettings& options, const Tokenizer& tokenizer, const std::filesystem::path& tokenizer_folder)
    : options_(options),
      tokenizer_(tokenizer),
      special_(tokenizer, options.eos_token, options.pad_token),
      folder_(tokenizer_folder),
      lossless_(options.token_boundary == "lossless" || !is_dpo(options)),
      is_template_given_(!options.chat_template.empty()),
      now_(start_of_day(options.template_date)),
      why_no_template_(fmt::format("{} has no chat template. Set chat_template to a Jinja file or a built-in name, "
                                   "such as chatml.",
                                   tokenizer_folder.string())) {
  for (const auto& [name, value] : options.chat_template_kwargs) variables_[name] = Json::parse(value.text);
  check_template_variables(variables_);
  if (!options.chat_template.empty()) {
    template_ = tool_template_ = prepared(ChatTemplate::named(options.chat_template));
    return;
  }
  try {
    template_ = prepared(ChatTemplate::of_model(folder_));
    tool_template_ = prepared(ChatTemplate::of_model(folder_, true));
  } catch (const InputError& error) {
    why_no_template_ = fmt::format("the model's chat template cannot be used: {}", error.what());
  }
}

std::optional<Encoder::Template> Encoder::prepared(const std::optional<ChatTemplate>& given) const {
  if (!given) return std::nullopt;
  const ChatTemplate opened = with_opening(*given, options_);
  return Template{opened, is_sft(options_) && options_.assistant_only_loss ? with_visible_tags(opened) : std::nullopt};
}

std::string Encoder::identity() const {
  std::string text =
      fmt::format("{} {} {} {}", tokenizer_identity(folder_), lossless_, is_template_given_, variables_.dump());
  text += fmt::format(" {} {} {} {} {}", options_.objective, options_.assistant_only_loss,
                      options_.completion_only_loss ? static_cast<int>(*options_.completion_only_loss) : -1,
                      options_.eos_token, options_.pad_token);
  for (const auto* found : {&template_, &tool_template_}) {
    const std::string source = *found ? (*found)->plain.source() : "";
    text += fmt::format(" {} {} {}", contains(source, "strftime_now") ? now_ : 0, source.size(), source);
  }
  return text;
}

EncodedRow Encoder::encode(const FileRecord& given, const RowSchema& schema) const {
  const RowPair read = read_pair(parse_record(given.record.text), schema);
  EncodedRow row{.layout = read.layout,
                 .remarks = read.remarks,
                 .file = given.file,
                 .has_lines = given.record.place.is_line,
                 .columns = read.columns,
                 .unread_columns = read.unread_columns,
                 .weight = read.terms.weight,
                 .margin = read.terms.margin,
                 .is_desirable = read.is_desirable};
  row.pair.is_single = read.is_single || !trains_on_pairs(options_);
  const bool is_whole = read.layout == RowLayout::kWholeStrings || read.layout == RowLayout::kWholeChats;
  if (is_whole && !read.is_single && row.pair.is_single)  // what the two sides share is known as the prompt
    row.layout = read.layout == RowLayout::kWholeChats ? RowLayout::kMessages : RowLayout::kStrings;
  const bool scores_prompt = is_sft(options_) && !options_.completion_only_loss.value_or(!(is_whole && read.is_single));
  if (is_kto(options_) && !read.is_single) {
    EncodedRow second = row;
    second.is_desirable = false;
    second.is_second_answer = true;
    row.unpaired.push_back(std::move(second));
  }
  const auto fill = [&](EncodedRow& one) {
    std::visit(
        [&](auto pair) {
          if (one.is_second_answer) swap_answers(pair);
          this->encode_pair(std::move(pair), scores_prompt, one);
        },
        read.pair);
    one.pair.line = given.record.place.number;
    review(one);
  };
  fill(row);
  std::ranges::for_each(row.unpaired, fill);
  return row;
}

void Encoder::review(EncodedRow& row) const {
  // SFT scores such turns, or skips them, because it is told to. A reward model scores no turn.
  if (is_sft(options_) || is_reward(options_)) row.remarks.remove(Remark::kOtherTurnsSkipped);
  if (is_reward(options_)) return row.remarks.remove(Remark::kBoundaryMoved);
  const TokenizedPair& tokens = row.pair;
  row.end_token = end_token_of(tokens.chosen_ids, tokens.chosen_scored);
  row.remarks.add(Remark::kNoEndToken, !tokens.chosen_scored.empty() && row.end_token == EncodedRow::kNoToken);
}

CutExample Encoder::cut(EncodedRow& row) const {
  CutExample example = truncate(row.pair, options_, row.remarks);
  example.file = row.file;
  example.weight = row.weight;
  example.margin = row.margin;
  example.is_desirable = row.is_desirable;
  if (is_reward(options_)) score_last_tokens(example, special_.pad_id());
  return example;
}

void Encoder::encode_pair(const PlainPair& pair, bool scores_prompt, EncodedRow& row) const {
  if (is_sft(options_) && options_.assistant_only_loss) {
    row.remarks.add(Remark::kNoTurns, row.layout == RowLayout::kWholeStrings);
    scores_prompt = scores_prompt && row.layout == RowLayout::kWholeStrings;  // else the answer is the assistant's
  }
  const std::string eos = special_.named("eos_token");
  if (eos.empty()) {
    throw InputError(
        fmt::format("an answer given as a string ends with the EOS token, and {} names none. Add "
                    "`eos_token` to its tokenizer_config.json.",
                    folder_.string()));
  }
  // A tokenizer that ends every text with EOS would put one after the prompt, and a second one after the answer.
  const TokenIds probe = tokenizer_.encode("a", true);
  const bool drop_last = lossless_ && probe.size() > 1 && probe.back() == tokenizer_.id_of(eos);
  const auto ids_of = [&](const std::string& text) {
    TokenIds ids = row.tokenize(tokenizer_, text, true);
    if (drop_last) ids.pop_back();
    return ids;
  };
  const auto whole = [&](const std::string& answer) {
    return ids_of(pair.prompt + answer + (answer.ends_with(eos) ? "" : eos));
  };
  const TokenIds prompt = ids_of(pair.prompt);
  const TokenIds chosen = whole(pair.chosen);
  row.split(scores_prompt ? TokenIds() : prompt, chosen, row.pair.is_single ? TokenIds() : whole(pair.rejected),
            lossless_);

  const auto bos = tokenizer_.id_of(special_.named("bos_token"));
  row.remarks.add(Remark::kTwoStartTokens, chosen.size() > 1 && chosen[0] == bos && chosen[1] == bos);
  row.remarks.add(Remark::kTemplateUnused, is_template_given_);
  row.remarks.add(Remark::kPlainForChatModel, template_ && !is_template_given_ && !pair.is_meant_plain);
  row.remarks.add(
      Remark::kEmptyPrompt,
      is_blank(pair.prompt) && !(row.pair.is_single && row.layout == RowLayout::kWholeStrings && !is_kto(options_)));
  row.remarks.add(Remark::kEmptyAnswer, is_blank(pair.chosen) || (!row.pair.is_single && is_blank(pair.rejected)));
}

void Encoder::encode_pair(TokenizedPair pair, bool scores_prompt, EncodedRow& row) {
  pair.is_single = row.pair.is_single;
  if (pair.is_single) pair.rejected_ids.clear(), pair.rejected_scored.clear();
  if (scores_prompt && !pair.prompt_ids.empty()) {
    pair.chosen_ids.insert(pair.chosen_ids.begin(), pair.prompt_ids.begin(), pair.prompt_ids.end());
    pair.prompt_ids.clear();
    pair.chosen_scored = {{0, static_cast<std::int32_t>(pair.chosen_ids.size())}};
  }
  row.pair = std::move(pair);
}

void Encoder::encode_pair(ChatPair pair, bool scores_prompt, EncodedRow& row) const {
  if (row.pair.is_single) pair.rejected.clear();
  if (scores_prompt) {
    pair.chosen = pair.followed_by(pair.chosen);
    pair.prompt.clear();
  }
  Json variables = special_.all();
  variables["documents"] = nullptr;
  variables.update(variables_);
  variables.update(pair.variables);
  if (variables["tools"].is_null()) variables["tools"] = field(variables_, "tools");
  const Template& found = template_for(!variables["tools"].is_null(), row.layout);
  const ChatTemplate& chat_template = found.plain;
  for (const auto& item : variables_.items()) {
    if (!contains(chat_template.source(), item.key()))
      row.remarks.add_detail(Remark::kVariableUnused, printable(item.key(), 40));
  }
  ChatScoring scoring{.lossless = lossless_, .tagged = found.tagged ? &*found.tagged : nullptr};
  if (is_sft(options_) && !options_.assistant_only_loss) scoring.turns = ChatScoring::Turns::all;
  if (is_reward(options_)) scoring.turns = ChatScoring::Turns::none;
  encode_chat_pair(std::move(pair), {chat_template, std::move(variables), now_}, tokenizer_, scoring, row);
}

const Encoder::Template& Encoder::template_for(bool has_tools, RowLayout layout) const {
  const std::optional<Template>& found = has_tools ? tool_template_ : template_;
  if (found) return *found;
  if (layout != RowLayout::kStringsAsChat)
    throw InputError(fmt::format("the row holds messages, and {}", why_no_template_));
  throw InputError(fmt::format(
      "the row's columns are the turns of a chat, and {} Or set prompt_format, for plain text.", why_no_template_));
}

std::int32_t Encoder::end_token_of(const TokenIds& answer, const Ranges& scored) const {
  if (scored.empty()) return EncodedRow::kNoToken;
  for (std::int32_t at = scored.back().end - 1; at >= scored.back().begin; --at) {
    const std::string text = tokenizer_.decode({&answer[at], 1});
    if (is_blank(text)) continue;  // ChatML puts a line break after its end token
    // A base model's tokenizer holds markers such as <|eot_id|> without naming them.
    const bool is_marker = text.size() > 2 && text.starts_with('<') && text.ends_with('>');
    return is_marker || text == special_.named("eos_token") ? answer[at] : EncodedRow::kNoToken;
  }
  return EncodedRow::kNoToken;
}

}  // namespace dpo
