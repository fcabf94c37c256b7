#pragma once

#include <vector>

#include "src/load/weight_source.hpp"
#include "src/zero/rank_context.hpp"
#include "src/zero/unit_layout.hpp"

namespace dpo {

/// Fills shards. A rank reads only the records that touch its own bytes, and converts or quantizes them on its device.
class Loader {
 public:
  /// The sizes of the constructor's buffers.
  static std::int64_t scratch_bytes(const ModelLayout& layout, Sharding sharding, DType source_type);
  static std::int64_t stage_bytes(const ModelLayout& layout);

  /// `scratch` is device memory, and `stage` pinned.
  Loader(const RankContext& context, const Tensor& scratch, const Tensor& stage)
      : context_(context), scratch_(scratch), stage_(stage) {}

  /// `shard` is this rank's part of the unit among `group`, in any memory. Collective.
  void load(const UnitLayout& unit, const WeightSource& source, Group group, const Tensor& shard) const;

 private:
  struct Span;

  void fetch(const Span& span, const WeightSource& source, const Tensor& values) const;
  void fetch_computed(const Span& span, const WeightSource& source, const Tensor& values) const;
  void load_dense(const Span& span, const WeightSource& source) const;
  void load_records(const Span& span, const WeightSource& source) const;
  /// The records that start before byte `first_own` of the unit are also another rank's.
  void quantize(const std::vector<Span>& spans, std::int64_t first_own, const WeightSource& source) const;
  void require_finite(const std::vector<Span>& spans, const std::vector<Tensor>& maxima, const WeightSource& source,
                      const Tensor& device_sums) const;
  void deliver(const Span& span, const Tensor& records) const;

  RankContext context_;
  Tensor scratch_, stage_;
};

}  // namespace dpo
