#include "src/data/dataset.hpp"

#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>
#include <map>

#include "io/json_lines.hpp"
#include "kernels/errors.hpp"
#include "src/data/encoder.hpp"
#include "src/data/shared_work.hpp"
#include "src/data/truncation.hpp"
#include "src/data/wire.hpp"

namespace dpo {
namespace {

std::uint64_t extend_fingerprint(std::uint64_t fingerprint, const Pair& pair) {
  std::string bytes;
  wire::put(bytes, pair.prefix);
  for (const Branch* branch : {&pair.chosen, &pair.rejected}) {
    wire::put(bytes, branch->tokens);
    wire::put(bytes, branch->scored);
  }
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), fingerprint);
}

std::optional<std::int32_t> most_common(const std::map<std::int32_t, std::int64_t>& counts) {
  if (counts.empty()) return std::nullopt;
  return std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; })->first;
}

[[noreturn]] void refuse_empty(const std::string& file, const Dataset& dataset) {
  if (dataset.rows == 0) {
    throw InputError(
        fmt::format("{}: holds no pair. Write one JSON object a line, with `chosen` and `rejected`.", file));
  }
  throw InputError(fmt::format("{} No pair is left.", dataset.notes.front()));  // notes on drops come first
}

}  // namespace

PairSource::PairSource(const Options& options, const std::filesystem::path& tokenizer_folder, std::int64_t vocabulary)
    : options_(options), tokenizer_folder_(tokenizer_folder), vocabulary_(vocabulary), tokenizer_(tokenizer_folder) {}

Dataset PairSource::training(const World& world) const { return load(options_.dataset_name, world); }

std::optional<Dataset> PairSource::evaluation(const World& world) const {
  if (!has_evaluation_set(options_)) return std::nullopt;
  return load(options_.eval_dataset_name, world);
}

void PairSource::inspect(const World& world, std::FILE* out) const { inspect(options_.dataset_name, world, out); }

void fetch_data(const Options& options) {
  for (const std::string& name : {options.dataset_name, options.eval_dataset_name}) {
    if (!name.empty()) const JsonLines readable(name);
  }
}

Dataset PairSource::load(const std::string& dataset_name, const World& world) const {
  std::vector<Pair> pairs;
  Dataset dataset = read(dataset_name, world, [&](const TokenizedPair&, Pair cut) { pairs.push_back(std::move(cut)); });
  dataset.pairs = std::move(pairs);
  return dataset;
}

Dataset PairSource::read(const std::string& dataset_name, const World& world, const KeepPair& keep) const {
  if (dataset_name.empty()) throw InputError("dataset_name is not set. Give it the path of a JSON Lines file.");
  Options options = options_;
  world.broadcast(options.template_date);  // ranks that start around midnight may differ on what today is

  std::optional<Encoder> encoder;
  std::optional<JsonLines> file;
  world.together([&] {
    if (world.leads()) file.emplace(dataset_name);
    encoder.emplace(options, tokenizer_, tokenizer_folder_, vocabulary_);
  });
  const auto encode = [&](const Record& record) {
    try {
      return encoder->encode(record);
    } catch (const InputError& error) {
      throw InputError(fmt::format("{}:{}: {}", dataset_name, record.line, error.what()));
    }
  };

  Dataset dataset;
  Tally tally;
  std::int64_t kept = 0;
  std::map<std::int32_t, std::int64_t> end_tokens;
  const auto take = [&](EncodedRow row) {
    if (tally.rows() == 0) dataset.layout = row.layout;
    row.remarks.add(Remark::kOtherLayout, row.layout != dataset.layout);
    Pair pair = truncate(row.pair, options, row.remarks);
    tally.count(row.pair.line, row.remarks);
    if (row.remarks.drop_pair()) return;
    ++kept;
    if (row.end_token != EncodedRow::kNoToken) ++end_tokens[row.end_token];
    dataset.fingerprint = extend_fingerprint(dataset.fingerprint, pair);
    keep(row.pair, std::move(pair));
  };
  const auto next = [&] { return file->next(); };
  encode_together(world, next, encode, take);

  dataset.rows = tally.rows();
  dataset.notes = tally.notes(dataset_name);
  dataset.end_token = most_common(end_tokens);
  if (kept == 0) refuse_empty(dataset_name, dataset);
  return dataset;
}

}  // namespace dpo
