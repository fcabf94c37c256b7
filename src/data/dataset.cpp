#include "src/data/dataset.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <map>

#include "kernels/errors.hpp"
#include "mpi/stop.hpp"
#include "src/data/encoder.hpp"
#include "src/data/example_store.hpp"
#include "src/data/kto_rows.hpp"
#include "src/data/repeats.hpp"
#include "src/data/selection.hpp"
#include "src/data/shared_work.hpp"
#include "src/data/text.hpp"
#include "src/data/token_cache.hpp"
#include "src/data/wire.hpp"

namespace dpo {
namespace {

constexpr std::uintmax_t kQuicklyReplayed = std::uintmax_t{128} << 20;
constexpr std::size_t kColumnsNamed = 40;

/// What every rank knows of the sources; only rank 0 opens their files.
struct Catalogue {
  std::vector<std::string> labels;
  std::vector<RowSchema> schemas;
  std::vector<std::string> files;
  std::vector<std::size_t> source_of_file;
};

/// Gives every rank the values of rank 0.
void share(const World& world, auto&... values) {
  std::string bytes;
  wire::put(bytes, values...);
  world.broadcast(bytes);
  std::string_view rest = bytes;
  wire::take(rest, values...);
}

Catalogue share_catalogue(const std::vector<DataSource>& sources, const World& world) {
  Catalogue catalogue;
  for (const DataSource& source : sources) {
    for (const SplitPart& part : source.parts)
      catalogue.files.insert(catalogue.files.end(), part.files.begin(), part.files.end());
    catalogue.source_of_file.resize(catalogue.files.size(), catalogue.labels.size());
    catalogue.labels.push_back(source.label);
    catalogue.schemas.push_back(source.schema);
  }
  share(world, catalogue.labels, catalogue.schemas, catalogue.files, catalogue.source_of_file);
  return catalogue;
}

/// Checkpoints keep this value, so the bytes that are hashed must not change.
std::uint64_t extend_fingerprint(std::uint64_t fingerprint, const CutExample& example) {
  std::string bytes;
  const auto add = [&](const auto& values) {
    const std::uint64_t count = values.size();
    bytes.append(reinterpret_cast<const char*>(&count), sizeof count);
    bytes.append(reinterpret_cast<const char*>(values.data()), std::span(values).size_bytes());
  };
  add(example.prefix);
  for (const CutCompletion& completion : example.completions) {
    add(completion.tokens);
    add(completion.scored);
  }
  if (example.weight != 1 || example.margin != 0) add(std::array{example.weight, example.margin});
  if (!example.is_desirable) bytes += "undesirable";
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), fingerprint);
}

/// What rank 0 learns as it reads.
struct FileFacts {
  std::vector<std::string> notes;
  std::int64_t stands_for = 0;
};

/// Cuts each tokenized row, and keeps count of what became of it.
class Collector {
 public:
  Collector(const Catalogue& catalogue, const Encoder& encoder, const DataSettings& options, const Dataset* training)
      : catalogue_(catalogue),
        encoder_(encoder),
        options_(options),
        parts_(catalogue.labels.size(), {Tally(example_noun(options))}),
        repeats_(options.drop_duplicates, training != nullptr ? &training->prompts : nullptr) {}

  /// None for a row that is dropped.
  std::optional<CutExample> take(EncodedRow& row) {
    Part& part = parts_[catalogue_.source_of_file[row.file]];
    if (dataset_.rows++ == 0) dataset_.layout = row.layout;
    if (part.tally.rows() == 0) {
      part.layout = row.layout;
      part.is_single = row.pair.is_single;
      part.columns = row.columns;
    }
    for (const std::string& name : row.unread_columns) {
      const bool is_new = std::ranges::find(part.unread, name) == part.unread.end();
      if (is_new && part.unread.size() <= kColumnsNamed) part.unread.push_back(name);
    }
    row.remarks.add(Remark::kOtherLayout, row.layout != part.layout);
    if (!row.is_second_answer) ++records_;
    CutExample pair = encoder_.cut(row);
    if (!row.remarks.drop_pair()) repeats_.see(pair, row);
    dataset_.filtered += row.remarks.has(Remark::kScoresTooClose) || row.remarks.has(Remark::kDuplicateDropped) ? 1 : 0;
    dataset_.trained_on += row.remarks.has(Remark::kPromptTrained) ? 1 : 0;
    part.tally.count(row.file, row.place(), row.remarks);
    if (row.remarks.drop_pair()) return std::nullopt;
    ++part.kept;
    if (row.end_token != EncodedRow::kNoToken) ++end_tokens_[row.end_token];
    dataset_.fingerprint = extend_fingerprint(dataset_.fingerprint, pair);
    return pair;
  }

  Dataset finish(const FileFacts& facts) {
    dataset_.stands_for = facts.stands_for * dataset_.rows / std::max<std::int64_t>(records_, 1);
    dataset_.files = catalogue_.files;
    dataset_.prompts = std::move(repeats_).prompts();
    for (std::size_t index = 0; index < parts_.size(); ++index) report(parts_[index], index);
    if (dataset_.rows == 0) {
      throw InputError(fmt::format("{}: holds no {}. Give it rows{}, or widen the slice.", catalogue_.labels.front(),
                                   example_noun(options_),
                                   trains_on_pairs(options_) ? " with `chosen` and `rejected`" : ""));
    }
    if (std::ranges::all_of(parts_, [](const Part& part) { return part.kept == 0; })) {
      throw InputError(fmt::format("{} No {} is left.", dataset_.notes.front(),
                                   example_noun(options_)));  // notes on drops come first
    }
    dataset_.notes.insert(dataset_.notes.end(), facts.notes.begin(), facts.notes.end());
    if (!end_tokens_.empty()) {
      dataset_.end_token =
          std::ranges::max_element(end_tokens_, {}, [](const auto& entry) { return entry.second; })->first;
    }
    return std::move(dataset_);
  }

 private:
  struct Part {
    Tally tally;
    RowLayout layout = RowLayout::kStrings;
    bool is_single = false;
    std::string columns;
    std::vector<std::string> unread;  ///< columns, in any row
    std::int64_t kept = 0;
  };

  void report(Part& part, std::size_t index) {
    const std::string& label = catalogue_.labels[index];
    std::string& line = dataset_.summary.emplace_back(
        fmt::format("{}: {} of {} {}s kept.", label, part.kept, part.tally.rows(), example_noun(options_)));
    if (part.tally.rows() > 0)
      line += fmt::format(" Layout: {}; {}.", part.columns, describe(part.layout, part.is_single));
    if (part.unread.size() > kColumnsNamed) part.unread.back() = "...";
    if (!part.unread.empty()) line += fmt::format(" Columns not read: {}.", fmt::join(part.unread, ", "));
    const bool has_one_file = std::ranges::count(catalogue_.source_of_file, index) == 1;
    const std::vector<std::string> files = has_one_file ? std::vector<std::string>() : catalogue_.files;
    if (part.tally.rows() > 0 && part.tally.pairs_with(Remark::kUserDropped) == part.tally.rows()) {
      throw InputError(part.tally.note(Remark::kUserDropped, label, files));
    }
    for (std::string& note : part.tally.notes(label, files)) dataset_.notes.push_back(std::move(note));
  }

  const Catalogue& catalogue_;
  const Encoder& encoder_;
  const DataSettings& options_;
  std::vector<Part> parts_;
  Repeats repeats_;
  std::map<std::int32_t, std::int64_t> end_tokens_;
  std::int64_t records_ = 0;  ///< a pair that is taken as two rows counts once
  Dataset dataset_;
};

void replay(std::optional<TokenCacheReader>& cache, const World& world, const TakePacked& take) {
  for (std::string chunk;; take(chunk)) {
    world.on_leader([&] { chunk = cache->next_chunk(); });
    world.broadcast(chunk);
    if (chunk.empty()) return;
  }
}

/// Gives `take` the rows that a stopped start has tokenized, and moves `selection` past them. Returns their number.
std::int64_t take_begun(std::optional<TokenCacheReader>& begun, std::optional<RowSelection>& selection,
                        const World& world, const TakePacked& take) {
  if (world.max(begun ? 1 : 0) == 0) return 0;
  std::int64_t count = 0;
  replay(begun, world, [&](std::string_view rows) {
    take(rows);
    world.on_leader([&] {
      for (; !rows.empty(); unpack_row(rows), ++count) selection->next();
    });
  });
  return count;
}

/// Gives `take` the selected rows, tokenized or from the cache.
FileFacts tokenize(const std::vector<DataSource>& sources, const DataSettings& options, Purpose purpose, Effort effort,
                   const Encoder& encoder, const EncodeRecord& encode, const World& world, const TakePacked& take) {
  std::optional<TokenCacheReader> cached, begun;
  std::optional<TokenCacheWriter> cache;
  std::optional<RowSelection> selection;
  world.on_leader([&] {
    const auto file = token_cache_file(sources, options, purpose, encoder.identity());
    std::error_code absent;
    if (file && (effort == Effort::whole || std::filesystem::file_size(*file, absent) <= kQuicklyReplayed)) {
      cached = TokenCacheReader::open(*file);
    }
    if (cached) return;
    if (effort == Effort::quick && bytes_in(sources) > kQuicklyTokenized) {
      selection = RowSelection::sample(sources, options);
    }
    if (selection) return;
    selection.emplace(sources, options, purpose);
    if (file) cache.emplace(*file);
    if (file) begun = TokenCacheReader::open(begun_file(*file));
  });
  std::vector<std::string> notes;
  if (world.max(cached ? 1 : 0) == 1) {
    replay(cached, world, take);
    if (cached) notes = cached->notes();
  } else {
    const auto next = [&] { return selection->next(); };
    const auto keep = [&](std::string_view rows) {
      if (cache) cache->add(rows);
      take(rows);
    };
    const auto stage = purpose == Purpose::training ? Preparation::training_tokens : Preparation::evaluation_tokens;
    const std::int64_t reused = take_begun(begun, selection, world, keep);
    try {
      encode_together(world, next, encode, keep);
    } catch (const Stopped&) {
      if (cache) cache->suspend();
      if (cache) note_progress(stage, cache->kept_bytes());
      throw;
    }
    if (selection) notes = selection->notes();
    if (const auto failure = cache ? cache->finish(notes) : std::nullopt) notes.push_back(*failure);
    if (cache) note_progress(stage, cache->kept_bytes());
    if (reused > 0) notes.push_back(fmt::format("{} rows had been tokenized before a stop.", reused));
  }
  share(world, notes);
  return {notes, world.max(selection ? selection->stands_for() : 0)};
}

}  // namespace

PairSource::PairSource(const DataSettings& options, const std::filesystem::path& tokenizer_folder,
                       std::int64_t vocabulary)
    : options_(options), tokenizer_folder_(tokenizer_folder), vocabulary_(vocabulary), tokenizer_(tokenizer_folder) {}

Dataset PairSource::training(const World& world) const {
  return collect(options_, Purpose::training, Effort::whole, world);
}

Dataset PairSource::training_or_sample(const World& world) const {
  try {
    return collect(options_, Purpose::training, Effort::quick, world);
  } catch (const InputError&) {
    return training(world);  // a sample's rows may lie outside the selection, or all be dropped
  }
}

std::optional<Dataset> PairSource::evaluation(const World& world, const Dataset* training) const {
  if (!options_.has_evaluation_set) return std::nullopt;
  return collect(options_, Purpose::evaluation, Effort::whole, world, training);
}

Dataset PairSource::load(const std::string& dataset_name, const World& world) const {
  DataSettings options = options_;
  options.dataset_name = dataset_name;
  options.datasets.clear();
  return collect(options, Purpose::training, Effort::whole, world);
}

std::vector<std::optional<CutExample>> PairSource::encode(std::span<const std::string> rows) const {
  const Encoder encoder(options_, tokenizer_, tokenizer_folder_);
  const RowSchema schema{.as_chat = options_.apply_chat_template,
                         .reads_margin = is_reward(options_),
                         .takes_singles = !is_dpo(options_),
                         .needs_label = is_kto(options_)};
  std::vector<std::optional<CutExample>> examples;
  for (const std::string& text : rows) {
    FileRecord given;
    given.record.text = text;
    given.record.place.number = std::ssize(examples) + 1;
    EncodedRow row = encoder.encode(given, schema);
    check_vocabulary(row, "a row in memory");
    CutExample example = encoder.cut(row);
    examples.push_back(row.remarks.drop_pair() ? std::nullopt : std::optional(std::move(example)));
  }
  return examples;
}

Dataset PairSource::collect(const DataSettings& options, Purpose purpose, Effort effort, const World& world,
                            const Dataset* training) const {
  ExampleStore store(&world);
  KtoRows labelled(options, purpose == Purpose::training);
  Dataset dataset = read(
      options, purpose, effort, world,
      [&](const EncodedRow& row, std::optional<CutExample> cut) {
        if (is_kto(options)) labelled.see(row, cut ? &*cut : nullptr);
        if (cut) store.add(*cut);
      },
      training);
  dataset.pairs = std::move(store).finish();
  if (!is_kto(options)) return dataset;
  dataset.pairs = labelled.arrange(dataset.pairs, world);
  if (const auto note = labelled.note_on_balance(dataset.pairs); note && purpose == Purpose::training)
    dataset.notes.push_back(*note);
  return dataset;
}

Dataset PairSource::read(DataSettings options, Purpose purpose, Effort effort, const World& world, const TakeRow& keep,
                         const Dataset* training) const {
  world.broadcast(options.template_date);  // ranks that start around midnight may differ on what today is
  std::vector<DataSource> sources;
  std::optional<Encoder> encoder;
  world.together([&] {
    encoder.emplace(options, tokenizer_, tokenizer_folder_);
    if (world.leads()) sources = find_sources(options, purpose);
  });
  const Catalogue catalogue = share_catalogue(sources, world);

  const auto encode = [&](const FileRecord& row) {
    try {
      return encoder->encode(row, catalogue.schemas[catalogue.source_of_file[row.file]]);
    } catch (const InputError& error) {
      throw InputError(fmt::format("{}: {}", describe(catalogue.files[row.file], row.record.place), error.what()));
    }
  };
  Collector collector(catalogue, *encoder, options, training);
  const auto take = [&](std::string_view rows) {
    while (!rows.empty()) {
      EncodedRow row = unpack_row(rows);
      const auto take_one = [&](EncodedRow& one) {
        check_vocabulary(one, catalogue.files[one.file]);
        std::optional<CutExample> cut = collector.take(one);
        keep(one, std::move(cut));
      };
      take_one(row);
      std::ranges::for_each(row.unpaired, take_one);
    }
  };
  return collector.finish(tokenize(sources, options, purpose, effort, *encoder, encode, world, take));
}

// Not the encoder's work, so that `inspect`, which may know no model, fills the cache that training reads.
void PairSource::check_vocabulary(const EncodedRow& row, const std::string& file) const {
  const std::int64_t limit = vocabulary_ > 0 ? vocabulary_ : std::int64_t{1} << 31;
  for (const TokenIds* ids : {&row.pair.prompt_ids, &row.pair.chosen_ids, &row.pair.rejected_ids}) {
    const auto beyond = std::ranges::find_if(*ids, [&](std::int32_t id) { return id >= limit; });
    if (beyond == ids->end()) continue;
    throw InputError(
        fmt::format("{}: the token '{}' has id {}, and the model has only {} embeddings. Use the model's own "
                    "tokenizer, or remove that text.",
                    describe(file, row.place()), printable(tokenizer_.decode({&*beyond, 1}), 60), *beyond, limit));
  }
}

void fetch_data(const DataSettings& options) {
  std::vector<DataSource> sources;
  if (has_training_set(options)) sources = find_sources(options, Purpose::training);
  if (options.has_evaluation_set && !holds_out(options)) {
    for (DataSource& source : find_sources(options, Purpose::evaluation)) sources.push_back(std::move(source));
  }
  for (const DataSource& source : sources) {
    for (const SplitPart& part : source.parts) {
      for (const std::filesystem::path& file : part.files) {
        if (!std::filesystem::exists(file))
          throw InputError(fmt::format("{}: does not exist. Check the path.", file.string()));
      }
    }
  }
}

}  // namespace dpo
