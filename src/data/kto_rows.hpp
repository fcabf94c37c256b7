#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "mpi/world.hpp"
#include "src/config/data_settings.hpp"
#include "src/data/encoded_row.hpp"

namespace dpo {

/// Puts labelled rows in the order in which TRL's KTO trainer has them, and gives each its KL sequence.
class KtoRows {
 public:
  /// Only rows to train on are shuffled. `options` must outlive this.
  KtoRows(const DataSettings& options, bool is_for_training)
      : options_(options), shuffles_(is_for_training && options.shuffle) {}

  /// Call for each row in turn, with `cut` null if it is dropped. Adds to `cut` what arrange() will need.
  void see(const EncodedRow& row, CutExample* cut);
  /// `kept` are those cuts. Collective.
  [[nodiscard]] Examples arrange(const Examples& kept, const World& world) const;
  /// For the user, unless the labels' counts and weights are balanced as KTO's authors advise.
  [[nodiscard]] std::optional<std::string> note_on_balance(const Examples& kept) const;

 private:
  const DataSettings& options_;
  bool shuffles_;
  std::int64_t records_ = 0;
  std::vector<std::int64_t>
      runs_;  ///< by kept row: pairs are unpaired in blocks, each a run of chosen and one of rejected answers
};

}  // namespace dpo
