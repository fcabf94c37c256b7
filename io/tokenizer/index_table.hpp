#pragma once

#include <bit>
#include <cstdint>
#include <vector>

namespace dpo::tokenizer {

/// A hash index into an array that is kept elsewhere. Loading and merging are mostly look-ups, and here one costs a
/// cache line, where std::unordered_map's costs three.
class IndexTable {
 public:
  static constexpr std::int32_t kAbsent = -1;

  /// For at most `entries` keys.
  explicit IndexTable(std::size_t entries = 0) : slots_(std::bit_ceil(2 * entries + 1)) {}

  /// `has_key(index)` says whether the array holds the wanted key at `index`.
  template <typename HasKey>
  [[nodiscard]] std::int32_t find(std::uint32_t hash, const HasKey& has_key) const {
    return slots_[probe(hash, has_key)].index;
  }

  /// Returns the index that the key had before.
  template <typename HasKey>
  std::int32_t assign(std::uint32_t hash, std::int32_t index, const HasKey& has_key) {
    Slot& slot = slots_[probe(hash, has_key)];
    const std::int32_t previous = slot.index;
    slot = {hash, index};
    return previous;
  }

 private:
  struct Slot {
    std::uint32_t hash = 0;
    std::int32_t index = kAbsent;
  };

  template <typename HasKey>
  [[nodiscard]] std::size_t probe(std::uint32_t hash, const HasKey& has_key) const {
    const std::size_t mask = slots_.size() - 1;
    std::size_t at = hash & mask;
    while (slots_[at].index != kAbsent && !(slots_[at].hash == hash && has_key(slots_[at].index))) at = (at + 1) & mask;
    return at;
  }

  std::vector<Slot> slots_;
};

}  // namespace dpo::tokenizer
