#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "io/tokenizer/tokenizer.hpp"
#include "mpi/world.hpp"
#include "src/config/data_settings.hpp"
#include "src/data/example.hpp"
#include "src/data/row_layout.hpp"

namespace dpo {

struct EncodedRow;
enum class Effort : std::uint8_t;
enum class Purpose : std::uint8_t;

struct Dataset {
  Examples pairs;                          ///< in file order; never empty
  std::vector<std::string> notes;          ///< what was dropped, cut or odd; each a whole message that names the file
  std::uint64_t fingerprint = 0;           ///< of the pairs' ids and scored ranges, not of their line numbers
  std::optional<std::int32_t> end_token;   ///< the special token that ends the scored answers
  RowLayout layout = RowLayout::kStrings;  ///< of the first row
  std::int64_t rows = 0;                   ///< that were selected, the dropped ones included
  std::vector<std::string> summary;        ///< a line for each data set of a mixture: its name, size and layout
  std::vector<std::string> files;          ///< what Example::file counts in
  std::int64_t stands_for = 0;             ///< if the rows are a sample, an estimate of how many there are in all
  std::int64_t filtered = 0;               ///< rows that were dropped at the user's wish: duplicates, and close scores
  std::unordered_set<std::uint64_t> prompts;  ///< their hashes; only of a training set
  std::int64_t trained_on = 0;                ///< of an evaluation set, the pairs whose prompt is in the training set
};

/// Turns data files into pairs, with one tokenizer and one set of options. Bad input throws InputError.
class PairSource {
 public:
  /// Token ids must be below `vocabulary`, unless that is 0.
  PairSource(const DataSettings& options, const std::filesystem::path& tokenizer_folder, std::int64_t vocabulary);

  /// The pairs to train on. Collective: the ranks share the work, and each gets all pairs.
  [[nodiscard]] Dataset training(const World& world) const;

  /// The same if that takes under a second or so; else a sample of them. Collective.
  [[nodiscard]] Dataset training_or_sample(const World& world) const;

  /// The pairs to evaluate on; none without an evaluation set. Collective. Those that share a prompt with `training`
  /// are counted.
  [[nodiscard]] std::optional<Dataset> evaluation(const World& world, const Dataset* training = nullptr) const;

  /// The `inspect` command, on the training pairs or on the `asked` rows. Collective; rank 0 prints to `out`. With
  /// `as_json`, the notes go to standard error. Returns the training set's `end_token`, if it read that set.
  std::optional<std::int32_t> inspect(const World& world, const InspectOptions& asked, bool as_json,
                                      std::FILE* out) const;

  /// training(), with `dataset_name` in place of the options' data sets.
  [[nodiscard]] Dataset load(const std::string& dataset_name, const World& world) const;

  /// An example for each row of JSON, or none where it is dropped, as by `max_length`. Not collective, and not for KTO,
  /// whose rows are grouped.
  [[nodiscard]] std::vector<std::optional<CutExample>> encode(std::span<const std::string> rows) const;

  [[nodiscard]] const Tokenizer& tokenizer() const { return tokenizer_; }

 private:
  using TakeRow = std::function<void(const EncodedRow& whole, std::optional<CutExample> cut)>;
  [[nodiscard]] Dataset collect(const DataSettings& options, Purpose purpose, Effort effort, const World& world,
                                const Dataset* training = nullptr) const;
  /// Gives each row to `keep`, with no cut if it is dropped, and returns all else that is known of the rows.
  [[nodiscard]] Dataset read(DataSettings options, Purpose purpose, Effort effort, const World& world,
                             const TakeRow& keep, const Dataset* training = nullptr) const;
  void check_vocabulary(const EncodedRow& row, const std::string& file) const;
  void show_named_rows(const World& world, const InspectOptions& asked, bool as_json, std::FILE* out) const;

  DataSettings options_;
  std::filesystem::path tokenizer_folder_;
  std::int64_t vocabulary_;
  Tokenizer tokenizer_;
};

/// Brings the training and evaluation sets that are on the Hub into the cache. Not collective.
void fetch_data(const DataSettings& options);

}  // namespace dpo
