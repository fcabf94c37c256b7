#include "src/data/prompts.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <unordered_set>

#include "kernels/errors.hpp"
#include "src/data/columns.hpp"
#include "src/data/encoder.hpp"
#include "src/data/row_pair.hpp"
#include "src/data/text.hpp"
#include "src/data/wire.hpp"

namespace dpo {
namespace {

/// Whatever a run trains, its prompts are read as those of pairs.
DataSettings for_pairs(DataSettings options) {
  options.objective = "dpo";
  return options;
}

/// A row as the readers of pairs take it, so that a prompt is read as it is in training.
struct PairRow {
  Json row;
  RowSchema schema;

  [[nodiscard]] EncodedRow encoded(const Encoder& encoder) const {
    return encoder.encode({0, {{}, row.dump()}}, schema);
  }
};

RowColumn first_column(const Json& row, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (RowColumn column = find_column(row, name); column && !column->is_null()) return column;
  }
  return {};
}

/// A whole chat's prompt is what comes before its last answer.
void take_prompt_of_chat(PairRow& pair) {
  const auto mapped = pair.schema.columns.find("prompt");
  const bool is_mapped = mapped != pair.schema.columns.end();
  const RowColumn chat = is_mapped ? find_column(pair.row, mapped->second)
                                   : first_column(pair.row, {"messages", "conversations", "conversation"});
  if (!chat || (!is_mapped && field(pair.row, "prompt").is_structured())) return;
  const Json given = chat_in_string(*chat).value_or(*chat);
  if (!given.is_array()) return;
  Messages messages = read_messages(given, printable(chat.name, 40), "user", pair.schema);
  while (!messages.empty() && is_assistant(messages.back())) messages.pop_back();
  pair.row[chat.name] = messages;
  pair.schema.columns["prompt"] = chat.name;
}

bool is_pair(const PairRow& pair) try {
  find_columns(pair.row, pair.schema);
  return true;
} catch (const InputError&) {
  return false;
}

/// Any row that is no pair gets two answers that stand in.
PairRow as_pair(const Json& row, const RowSchema& schema) {
  if (const RowColumn ids = first_column(row, {"prompt_ids", "prompt_input_ids"});
      ids && !schema.columns.contains("prompt"))
    return {{{"prompt_ids", *ids}, {"chosen_ids", {0U}}, {"rejected_ids", {1U}}}, {}};
  PairRow pair{row, schema};
  if (is_pair(pair)) return pair;
  take_prompt_of_chat(pair);
  if (!pair.schema.as_chat && field(row, "completion").is_structured()) pair.schema.as_chat = true;
  for (const std::string side : {"chosen", "rejected"}) {
    const std::string name = pair.schema.columns[side] = "stand-in for " + side;
    pair.row[name] = side;
    if (!schema.only.empty()) pair.schema.only.push_back(name);
  }
  if (find_columns(pair.row, pair.schema).prompt || !schema.prompt_format.empty()) return pair;
  throw InputError(fmt::format(
      "the row has no prompt (its columns: {}). Name its column `prompt`, or set columns: prompt=NAME.", keys_of(row)));
}

PairRow row_of_text(const std::string& text, bool as_chat) {
  RowSchema schema;
  schema.as_chat = as_chat;
  return as_pair({{"prompt", text}}, schema);
}

Json prompt_row(const PairRow& given) {
  const RowPair read = read_pair(given.row, given.schema);
  if (const auto* plain = std::get_if<PlainPair>(&read.pair)) return {{"prompt", plain->prompt}};
  const auto* chat = std::get_if<ChatPair>(&read.pair);
  if (chat == nullptr) return Json::object();
  Json row = {{"prompt", chat->prompt}};
  for (const auto& item : chat->variables.items()) {
    if (item.value().is_null()) continue;
    (item.key() == "tools" ? row : row["chat_template_kwargs"])[item.key()] = item.value();
  }
  return row;
}

/// What is said of answers is not wanted.
Remarks on_prompt(const Remarks& all) {
  Remarks kept;
  for (const auto& [remark, detail] : all.all()) {
    for (const Remark wanted :
         {Remark::kUserDropped, Remark::kSystemDropped, Remark::kToolResultDropped, Remark::kOtherRoleDropped,
          Remark::kEarlierReasoningDropped, Remark::kTemplateDropsTools, Remark::kUnknownCharacter,
          Remark::kTwoStartTokens, Remark::kUnreadColumn, Remark::kPlainForChatModel, Remark::kVariableUnused}) {
      if (remark == wanted) kept.add_detail(remark, detail);
    }
  }
  return kept;
}

class PromptReader {
 public:
  PromptReader(const DataSettings& options, const Tokenizer& tokenizer, const std::filesystem::path& folder,
               std::int64_t vocabulary)
      : options_(options),
        of_pairs_(for_pairs(options)),
        tokenizer_(tokenizer),
        encoder_(of_pairs_, tokenizer, folder),
        vocabulary_(vocabulary) {}

  Prompts read(std::span<const std::string> given, Purpose purpose) && {
    given.empty() ? read_data(purpose) : read_given(given);
    if (cut_ > 0) prompts_.notes.push_back(fmt::format("{} prompts lost their start to max_prompt_length.", cut_));
    return std::move(prompts_);
  }

 private:
  void read_given(std::span<const std::string> texts) {
    for (const std::string& text : texts) {
      try {
        std::ignore = tokenizer_.encode(text, false);  // which refuses all but UTF-8
        add(row_of_text(text, options_.apply_chat_template.value_or(encoder_.has_template())));
        prompts_.given_rows.emplace_back("{}");
      } catch (const InputError& error) {
        throw InputError(fmt::format("--prompt: {}", error.what()));
      }
    }
  }

  void read_data(Purpose purpose) {
    std::vector<DataSource> sources = find_sources(options_, purpose);
    std::vector<std::string> files;
    std::vector<const RowSchema*> schemas;  // by file
    for (DataSource& source : sources) {
      source.schema.wants_prompts = true;
      source.schema.takes_singles = false;
      source.schema.pairs_feedback &= holds_out(options_);  // which must count the rows as training does
      for (const SplitPart& part : source.parts) files.insert(files.end(), part.files.begin(), part.files.end());
      schemas.resize(files.size(), &source.schema);
    }
    RowSelection selection(sources, options_, purpose);
    Tally tally;
    while (const std::optional<FileRecord> next = selection.next()) {
      const auto& [file, record] = *next;
      try {
        const Json row = parse_record(record.text);
        tally.count(file, record.place, add(as_pair(row, *schemas[file])));
        prompts_.given_rows.push_back(row.dump());
      } catch (const InputError& error) {
        throw InputError(fmt::format("{}: {}", describe(files[file], record.place), error.what()));
      }
    }
    const std::string& label = sources.front().label;
    if (prompts_.ids.empty())
      throw InputError(fmt::format("{}: holds no prompt. Give it rows with `prompt`, or widen the slice.", label));
    prompts_.notes = tally.notes(label, files.size() > 1 ? files : std::vector<std::string>());
    prompts_.notes.insert(prompts_.notes.end(), selection.notes().begin(), selection.notes().end());
  }

  Remarks add(const PairRow& pair) {
    EncodedRow encoded = pair.encoded(encoder_);
    TokenIds ids = encoded.whole_prompt();
    if (ids.empty()) throw InputError("the prompt has no token for an answer to follow. Give it some text.");
    if (const std::int32_t id = std::ranges::max(ids); id >= vocabulary_) {
      throw InputError(fmt::format(
          "the prompt has the token id {}, and the model has only {} embeddings. Use the model's own tokenizer.", id,
          vocabulary_));
    }
    Json row = prompt_row(pair);
    if (!row.contains("prompt")) row = {{"prompt", tokenizer_.decode(ids)}, {"prompt_ids", ids}};
    if (const std::int64_t most = options_.max_prompt_length.value_or(std::ssize(ids)); std::ssize(ids) > most) {
      ids.erase(ids.begin(), ids.end() - most);
      ++cut_;
    }
    prompts_.ids.push_back(std::move(ids));
    prompts_.rows.push_back(row.dump());
    return on_prompt(encoded.remarks);
  }

  const DataSettings& options_;
  DataSettings of_pairs_;
  const Tokenizer& tokenizer_;
  Encoder encoder_;
  std::int64_t vocabulary_;
  std::int64_t cut_ = 0;
  Prompts prompts_;
};

}  // namespace

Prompts Prompts::distinct(std::size_t most) const {
  Prompts kept;
  std::unordered_set<std::uint64_t> seen;
  for (std::size_t i = 0; i < ids.size() && kept.ids.size() < most; ++i) {
    if (!seen.insert(hash_of(ids[i])).second) continue;
    kept.ids.push_back(ids[i]);
    kept.rows.push_back(rows[i]);
    kept.given_rows.push_back(given_rows[i]);
  }
  return kept;
}

std::uint64_t Prompts::fingerprint() const {
  std::uint64_t hash = 0;
  for (const TokenIds& prompt : ids) hash = hash_of(prompt, hash);
  return hash;
}

Prompts read_prompts(const World& world, const DataSettings& options, std::span<const std::string> given,
                     const Tokenizer& tokenizer, const std::filesystem::path& tokenizer_folder, std::int64_t vocabulary,
                     bool for_training) {
  const Purpose purpose = options.has_evaluation_set && !for_training ? Purpose::evaluation : Purpose::training;
  std::string bytes;
  Prompts prompts;
  world.on_leader([&] {
    prompts = PromptReader(options, tokenizer, tokenizer_folder, vocabulary).read(given, purpose);
    wire::put(bytes, prompts.ids, prompts.rows, prompts.notes);
  });
  world.broadcast(bytes);
  std::string_view rest = bytes;
  wire::take(rest, prompts.ids, prompts.rows, prompts.notes);
  prompts.given_rows.resize(prompts.ids.size());
  return prompts;
}

TokenIds end_tokens(const DataSettings& options, const Tokenizer& tokenizer,
                    const std::filesystem::path& tokenizer_folder) {
  TokenIds ids;
  const DataSettings of_pairs = for_pairs(options);
  const Encoder encoder(of_pairs, tokenizer, tokenizer_folder);
  for (const bool as_chat : {false, true}) {
    try {
      const std::int32_t id = row_of_text("Hello", as_chat).encoded(encoder).end_token;
      if (id != EncodedRow::kNoToken) ids.push_back(id);
    } catch (const InputError&) {
      continue;  // it has no EOS, or no template
    }
  }
  return ids;
}

}  // namespace dpo
